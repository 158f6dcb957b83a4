import numpy as np
import pytest
from onnx import TensorProto

from tests.support.nodes import agrees, fails, gives


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape)


def parts(z):
    return np.stack([z.real, z.imag], -1)


# The last is prime, and would take minutes at n squared.
@pytest.mark.parametrize("n", [1, 2, 7, 12, 30, 64, 77, 400, 100003])
def test_any_length(n):
    z = noise(2, n, 2) @ [1, 1j]
    gives(parts(np.fft.fft(z)), "DFT", parts(z))
    gives(parts(np.fft.ifft(z)), "DFT", parts(z), inverse=1)


@pytest.mark.parametrize("length", [4, 5, 14])
def test_one_sided_with_a_length_and_an_axis(length):
    x = noise(2, 6, 3)
    spectrum = np.fft.rfft(x, length, 1)
    gives(parts(spectrum), "DFT", x[..., None], length, 1, onesided=1)
    gives(parts(spectrum), "DFT", x[..., None], length, opset=17, onesided=1)
    signal = np.fft.irfft(spectrum, 7, 1)[..., None]
    gives(signal, "DFT", parts(spectrum), 7, -3, onesided=1, inverse=1)


def test_stft():
    x, window = noise(2, 50, 1), np.hanning(12)
    frames = np.lib.stride_tricks.sliding_window_view(x[..., 0], 12, 1)[:, ::5]
    gives(parts(np.fft.rfft(frames * window)), "STFT", x, 5, window)
    gives(parts(np.fft.fft(frames)), "STFT", x[..., 0], 5, None, 12, onesided=0)


@pytest.mark.parametrize("name", ["HannWindow", "HammingWindow", "BlackmanWindow"])
def test_windows(name):
    agrees(name, 9)
    agrees(name, 10, periodic=0, output_datatype=TensorProto.DOUBLE)


def test_mel_weight_matrix():
    agrees("MelWeightMatrix", 80, 400, 16000, 0.0, 8000.0)
    agrees("MelWeightMatrix", 5, 64, 8000, 125.0, 3000.0)


def test_faults_are_named():
    x = noise(1, 8, 1)
    fails("dft_length must be from 1", "DFT", x, 0)
    fails("memory", "DFT", x, 2**47 - 1)
    fails("is the last", "DFT", x, None, -1)
    fails("real.*complex", "DFT", noise(1, 8, 3))
    fails("frame_step must be from 1", "STFT", x, 0, None, 4)
    fails("signal's 8 samples", "STFT", x, 1, None, 9)
    fails("as long as frame_length", "STFT", x, 1, noise(3), 4)
    fails("half the sample rate", "MelWeightMatrix", 4, 16, 100, 0.0, 80.0)

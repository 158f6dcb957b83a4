// Downloads models from a Hugging Face hub.
#pragma once

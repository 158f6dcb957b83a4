"""Two types of one name share their inline members at link time, and no compiler says so."""

import collections
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
DEFINITION = re.compile(r"^(?:struct|class|enum class) (\w+)(?: final)?(?: : [^{]*)? \{", re.M)
PRIVATE = re.compile(r"^namespace \{$.*?^\}  // namespace$", re.M | re.S)
NAMESPACE = re.compile(r"^namespace ([\w:]+) \{$|^\}  // namespace [\w:]+$", re.M)


def namespaces_open_after(text):
    names = []
    for opened in NAMESPACE.findall(text):
        names = [*names, opened] if opened else names[:-1]
    return names


def test_no_two_files_define_a_type_of_the_same_name():
    homes = collections.defaultdict(list)
    for path in [*ROOT.glob("engine/**/*.[hc]*"), *ROOT.glob("server/**/*.[hc]*")]:
        if path.suffix not in (".h", ".cc"):
            continue
        text = PRIVATE.sub("", path.read_text())
        for definition in DEFINITION.finditer(text):
            name = "::".join([*namespaces_open_after(text[: definition.start()]), definition[1]])
            homes[name].append(str(path.relative_to(ROOT)))
    assert {"onnxd::Tensor", "onnxd::Api", "onnxd::simd::GemmArgs"} <= homes.keys()
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}

import numpy as np

from mxtile.formats import limits
from mxtile.native.build import SOURCE_ROOT
from mxtile.native.library import library_artifact, load

SIGNATURE = "void turn(const float *radians, float *out, int count)"


def test_angles_are_as_good_as_rounded_doubles_up_to_the_longest_context(tmp_path):
    (api := tmp_path / "turn.h").write_text(f"#pragma GCC visibility push(default)\n{SIGNATURE};\n")
    (source := tmp_path / "turn.c").write_text(
        f'#include "cpu/rope.h"\n#include "turn.h"\n{SIGNATURE} {{\n'
        "    while (count--) ((angle *)out)[count] = angle_of(radians[count]);\n}\n"
    )
    library = load(library_artifact("test", api, [source, SOURCE_ROOT / "cpu" / "rope.h"], extra=["-DMX_SCALAR"]))
    radians = np.append(np.geomspace(1e-9, limits.CONTEXT.most, 100_000), 0).astype(np.float32)
    found = np.empty((len(radians), 2), np.float32)
    library.lib.turn(*(library.ffi.from_buffer("float[]", each) for each in (radians, found)), len(radians))
    wanted = np.exp(1j * radians.astype(np.float64))
    assert np.abs(found - np.stack([wanted.real, wanted.imag], 1)).max() < 2.0**-24

"""What an AMD code object says of its kernels."""

import struct

import msgpack

ELF_HEADER_BYTES = 64
NOTE_START = struct.pack("<I", 32) + b"AMDGPU\0\0"
"""The type NT_AMDGPU_METADATA and its owner, which follow the note's size."""


def image_size(header):
    """The table of sections comes last."""
    start, each, count = struct.unpack_from("<Q10xHH", header, 40)
    return start + each * count


def metadata(image):
    at = image.index(NOTE_START)
    (size,) = struct.unpack_from("<I", image, at - 4)
    return msgpack.unpackb(image[at + len(NOTE_START) :][:size])


def kernels(image):
    return {kernel[".name"]: kernel for kernel in metadata(image)["amdhsa.kernels"]}

"""What an AMD code object says of its kernels."""

import struct

import msgpack

ELF_HEADER_BYTES = 64
SECTION_TABLE, SYMBOL_TABLE, VOP3P = "<Q10xHH", 2, 0xCC
NOTE_START = struct.pack("<I", 32) + b"AMDGPU\0\0"
"""The type NT_AMDGPU_METADATA and its owner, which follow the note's size."""


def image_size(header):
    """The table of sections comes last."""
    start, each, count = struct.unpack_from(SECTION_TABLE, header, 40)
    return start + each * count


def metadata(image):
    at = image.index(NOTE_START)
    (size,) = struct.unpack_from("<I", image, at - 4)
    return msgpack.unpackb(image[at + len(NOTE_START) :][:size])


def packed_opcodes(image, kernel):
    """Those of the words in a kernel that begin as a VOP3P instruction does: the dot products and WMMA."""
    sections = [
        struct.unpack_from("<4xI8xQQQI", image, start + at * each)
        for start, each, count in [struct.unpack_from(SECTION_TABLE, image, 40)]
        for at in range(count)
    ]
    _, _, first, size, link = next(section for section in sections if section[0] == SYMBOL_TABLE)
    for name, section, address, length in struct.iter_unpack("<I2xHQQ", image[first : first + size]):
        if image.startswith(f"{kernel}\0".encode(), sections[link][2] + name):
            code = image[address - sections[section][1] + sections[section][2] :][:length]
            return {word >> 16 & 0x7F for (word,) in struct.iter_unpack("<I", code) if word >> 24 == VOP3P}
    raise KeyError(kernel)


def kernels(image):
    return {kernel[".name"]: kernel for kernel in metadata(image)["amdhsa.kernels"]}

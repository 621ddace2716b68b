"""Leaves in a shared library the kernels that one GPU runs, all of them as machine code."""

import hashlib
import re
import struct
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

FATBIN, ZSTD = b"\x50\xed\x55\xba\x01\x00\x10\x00", b"\x28\xb5\x2f\xfd"
PTX, CUBIN = 1, 2
# These are attention and Marlin for float16, and attention with soft caps or for MLA's heads.
UNUSED = rb"flash_fwd_\w*(fp16|softcap|hdim\d+_\d)|6MarlinILl1125899906910725E"
# Hopper and its successors have scaled products of their own, and these take minutes to compile.
BEFORE_HOPPER = rb"enable_sm75_to_sm80"


class Image(NamedTuple):
    kind: int
    arch: int
    code: slice


def fatbins(library: bytearray) -> Iterator[tuple[slice, list[Image]]]:
    """Yields each source file's place, and its code for each architecture."""
    end = 0
    while (start := library.find(FATBIN, end)) >= 0:
        at, images = start + 16, []
        end = at + struct.unpack_from("<Q", library, start + 8)[0]
        while at < end:
            kind, header, padded, size, arch = struct.unpack_from("<H2xIQI8xI", library, at)
            images.append(Image(kind, arch, slice(at + header, at + header + (size or padded))))
            at += header + padded
        yield slice(start, end), images


def runnable(images: list[Image], arch: int) -> list[Image]:
    """Machine code runs within its own generation, and PTX on any later one."""
    older = sorted((each for each in images if each.arch <= arch), key=lambda each: each.arch)
    native = [each for each in older if each.kind == CUBIN and each.arch // 10 == arch // 10]
    return native or [each for each in older if each.kind == PTX][-1:]


def decompressed(code: bytes) -> bytes:
    return subprocess.check_output(["zstd", "-dc"], input=code) if code.startswith(ZSTD) else code


def assemble(ptx: bytes, arch: int, cache: Path) -> bytes:
    """A driver refuses the PTX of a newer toolkit, and takes a minute over one of Marlin's files."""
    fatbin = cache / f"{hashlib.sha256(ptx).hexdigest()}-{arch}.fatbin"
    if not fatbin.exists():
        source, partial = fatbin.with_suffix(".ptx"), fatbin.with_suffix(".partial")
        # Every nvcc of CUDA 13 reads version 9.0, and fails on an instruction that it does not know.
        source.write_bytes(re.sub(rb"\.version 9\.\d+", b".version 9.0", ptx.rstrip(b"\0")))
        flags = [f"-gencode=arch=compute_{arch},code=sm_{arch}", "-Xfatbin=-compress-all"]
        subprocess.run(
            ["nvcc", "--fatbin", *flags, "--compress-mode=size", source, "-o", partial], check=True
        )
        partial.rename(fatbin)
        source.unlink()
    return fatbin.read_bytes()


def trim(library: bytearray, arch: int, assembler: Callable[[bytes], bytes]) -> None:
    """Nothing moves, as the host's code points here. What goes becomes zeros, which compress to nothing."""
    unused = re.compile(UNUSED + b"|" + BEFORE_HOPPER if arch >= 90 else UNUSED)
    for place, images in fatbins(library):
        kept = {each.code.start: decompressed(bytes(library[each.code])) for each in runnable(images, arch)}
        for image in images:
            code = kept.get(image.code.start)
            if code is None or unused.search(code):
                library[image.code] = bytes(image.code.stop - image.code.start)
            elif image.kind == PTX:
                fatbin, room = assembler(code), place.stop - place.start
                if len(fatbin) > room:
                    raise ValueError(f"the machine code for the PTX at byte {place.start} does not fit there")
                library[place] = fatbin.ljust(room, b"\0")
                break

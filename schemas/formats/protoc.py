"""Compiles Protobuf schemas. The compiler is a process of its own, as it may abort."""

import base64
import contextlib
import signal
import subprocess
import sys
import tempfile
from pathlib import Path, PurePosixPath

import google.type
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from google.protobuf.message import DecodeError

from .codec import Source

_KNOWN_IMPORTS = [Path(__file__).parent / "protos", f"google/type={google.type.__path__[0]}"]
_MAIN = "stepline-main.proto"
_SECONDS = 60


def files_of(source: Source) -> list[FileDescriptorProto]:
    """Each comes after its imports, so the schema's own is the last."""
    with tempfile.TemporaryDirectory() as scratch:
        folder, ready = Path(scratch, "text"), FileDescriptorSet()
        folder.mkdir()
        for name, each in (source.all_references() | {_MAIN: source}).items():
            if descriptor := _as_descriptor(each.text):
                descriptor.name = name
                ready.file.append(descriptor)
                continue
            if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
                raise ValueError(f"the import '{name}' leads out of its folder")
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(each.text, encoding="utf-8")
        if not ready.file:
            return _compile(folder, _MAIN)
        # Descriptors are not looked into for their imports, so the known ones are compiled first.
        own = {file.name for file in ready.file} | source.all_references().keys()
        if known := {name for file in ready.file for name in file.dependency} - own:
            ready.file.extend(file for file in _compile(folder, *known) if file.name not in own)
        (given := Path(scratch, "given")).write_bytes(ready.SerializeToString())
        return _compile(folder, f"--descriptor_set_in={given}", _MAIN)


def source_of(path: Path) -> Source:
    """With the files that it imports from its folder."""
    sources: dict[str, Source] = {}
    for file in _compile(path.parent, path.name):
        is_known = file.name.startswith(("google/protobuf/", "google/type/", "confluent/"))
        if not is_known:
            text = (path.parent / file.name).read_text(encoding="utf-8-sig")
            references = {name: sources[name] for name in file.dependency if name in sources}
            sources[file.name] = Source("PROTOBUF", text, references)
    return sources[path.name]


def _as_descriptor(text: str) -> FileDescriptorProto | None:
    """Confluent's Python client registers this form, and some registries give it back so."""
    with contextlib.suppress(ValueError, DecodeError):
        return FileDescriptorProto.FromString(base64.b64decode(text, validate=True))
    return None


def _compile(folder: Path, *arguments: str) -> list[FileDescriptorProto]:
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "set")
        command = [
            sys.executable,
            "-P",
            "-m",
            "grpc_tools.protoc",
            "--include_imports",
            f"-o{output}",
        ]
        command += [f"-I{place}" for place in (".", *_KNOWN_IMPORTS)]
        ended = subprocess.run(
            [*command, *arguments], cwd=folder, capture_output=True, timeout=_SECONDS, check=False
        )
        if -ended.returncode in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT):
            raise OSError("the Protobuf compiler was killed")
        if ended.returncode:
            said = " ".join(ended.stderr.decode(errors="replace").splitlines()[:3])
            raise ValueError(f"this is no usable Protobuf schema: {said}")
        return list(FileDescriptorSet.FromString(output.read_bytes()).file)

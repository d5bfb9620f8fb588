//! The programs and maps of a loaded eBPF object, by name.

use std::os::fd::{AsFd, OwnedFd};

use aya::Ebpf;
use aya::maps::Map;
use aya::programs::Program;
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen};

use crate::error::{Error, Step, missing};

pub(crate) fn program<'a, T>(programs: &'a mut Ebpf, name: &str) -> Result<&'a mut T, Error>
where
    &'a mut T: TryFrom<&'a mut Program, Error = aya::programs::ProgramError>,
{
    programs.program_mut(name).ok_or_else(|| missing(name))?.try_into().step("open a program")
}

pub(crate) fn take<T>(programs: &mut Ebpf, name: &str) -> Result<T, Error>
where
    T: TryFrom<Map, Error = aya::maps::MapError>,
{
    programs.take_map(name).ok_or_else(|| missing(name))?.try_into().step("open a map")
}

/// A file system that is attached nowhere, and goes with its descriptor.
pub(crate) fn mount_bpffs() -> rustix::io::Result<OwnedFd> {
    let context = fsopen("bpf", FsOpenFlags::FSOPEN_CLOEXEC)?;
    fsconfig_create(&context)?;
    fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())
}

pub(crate) fn map_fd(programs: &Ebpf, name: &str) -> Result<OwnedFd, Error> {
    use Map::{HashMap, LpmTrie, ProgramArray, RingBuf, SkStorage, SockMap};
    let Some(
        HashMap(map) | LpmTrie(map) | ProgramArray(map) | RingBuf(map) | SkStorage(map)
        | SockMap(map),
    ) = programs.map(name)
    else {
        return Err(missing(name));
    };
    map.fd().as_fd().try_clone_to_owned().step("hold a map")
}

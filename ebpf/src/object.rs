//! The programs and maps of a loaded eBPF object, by name.

use std::os::fd::{AsFd, OwnedFd};
use std::panic::resume_unwind;
use std::thread;

use aya::maps::Map;
use aya::programs::Program;
use aya::{Ebpf, EbpfLoader};
use landlock::{AccessFs, Ruleset, RulesetAttr, RulesetCreated};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen};

use crate::error::{Error, Step, missing};

/// Makes a loader without the kernel's BTF, which our objects do not use. aya would parse it
/// unasked, which takes longer than verifying the programs, so it gets a thread that can read no file.
pub(crate) fn loader<'a>() -> Result<EbpfLoader<'a>, Error> {
    let without_files = || {
        let ruleset = Ruleset::default().handle_access(AccessFs::ReadFile);
        // Without Landlock, only time is lost.
        let _ = ruleset.and_then(Ruleset::create).and_then(RulesetCreated::restrict_self);
        EbpfLoader::new()
    };
    let mut loader = thread::scope(|scope| {
        let thread = thread::Builder::new().spawn_scoped(scope, without_files);
        Ok::<_, Error>(thread.step("start a thread")?.join().unwrap_or_else(|it| resume_unwind(it)))
    })?;
    loader.btf(None);
    Ok(loader)
}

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

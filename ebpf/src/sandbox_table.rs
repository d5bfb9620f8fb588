//! The kernel's table of sandboxes, in which any thread can cut one off.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use aya::maps::{self, MapData, MapError};

use crate::layout::{QUARANTINED, SandboxEntry};
use crate::sandbox_id::SandboxId;

/// Its lock is held for a system call or two, so a quarantine need not wait for the gateway's owner.
#[derive(Clone)]
pub struct SandboxTable(Arc<Mutex<Table>>);

/// Keeps a sandbox quarantined, whatever its settings say, until it is dropped.
pub struct QuarantineGuard(SandboxTable, SandboxId);

struct Table {
    map: maps::HashMap<MapData, u32, SandboxEntry>,
    overrides: HashMap<SandboxId, Override>,
}

struct Override {
    guards: usize,
    /// The entry's flags without the override.
    flags: u32,
}

impl SandboxTable {
    pub(crate) fn new(map: maps::HashMap<MapData, u32, SandboxEntry>) -> Self {
        Self(Arc::new(Mutex::new(Table { map, overrides: HashMap::new() })))
    }

    /// Cuts a sandbox off now, and also if it is opened later. The caller drops the guard once the
    /// sandbox's settings say so too.
    pub fn quarantine(&self, id: SandboxId) -> QuarantineGuard {
        let mut table = self.lock();
        let flags = table.set_flags(id, |flags| flags | QUARANTINED).unwrap_or_default();
        table.overrides.entry(id).or_insert(Override { guards: 0, flags }).guards += 1;
        QuarantineGuard(self.clone(), id)
    }

    pub(crate) fn insert(&self, mut entry: SandboxEntry) -> Result<(), MapError> {
        let mut table = self.lock();
        if let Some(Override { flags, .. }) = table.overrides.get_mut(&SandboxId(entry.id)) {
            *flags = entry.flags;
            entry.flags |= QUARANTINED;
        }
        table.map.insert(entry.id, entry, 0)
    }

    #[cfg(test)]
    pub(crate) fn get(&self, id: SandboxId) -> Result<SandboxEntry, MapError> {
        self.lock().map.get(&id.0, 0)
    }

    /// Closes a sandbox. One that was never opened has no entry.
    pub(crate) fn remove(&self, id: SandboxId) {
        let _ = self.lock().map.remove(&id.0);
    }

    fn lock(&self) -> MutexGuard<'_, Table> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Table {
    /// Returns the flags before, unless the sandbox is closed. A failure is made good by the next
    /// [`SandboxTable::insert`], whose caller closes the sandbox if that fails too.
    fn set_flags(&mut self, id: SandboxId, change: impl FnOnce(u32) -> u32) -> Option<u32> {
        let entry = self.map.get(&id.0, 0).ok()?;
        let flags = change(entry.flags);
        if flags != entry.flags {
            let _ = self.map.insert(id.0, SandboxEntry { flags, ..entry }, 0);
        }
        Some(entry.flags)
    }
}

impl Drop for QuarantineGuard {
    fn drop(&mut self) {
        let (mut table, id) = (self.0.lock(), self.1);
        let Some(Override { guards, flags }) = table.overrides.get_mut(&id) else { return };
        *guards -= 1;
        if let (0, flags) = (*guards, *flags) {
            table.overrides.remove(&id);
            table.set_flags(id, |_| flags);
        }
    }
}

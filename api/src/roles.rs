//! The roles that groups of the host can have, and what marks a sandbox as one person's.

use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::record::Labels;

/// What a group of the host may do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    /// All that the others may, and every change.
    Admin,
    /// Sees and answers questions, and begins quarantines.
    Approver,
    /// Runs sandboxes of their own, and sees only those.
    User,
    /// Reads the journal, and changes nothing.
    Auditor,
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Admin => "admin",
            Self::Approver => "approver",
            Self::User => "user",
            Self::Auditor => "auditor",
        })
    }
}

/// What someone may ask of a shim. Each level includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Serialize, Deserialize)]
pub enum Access {
    /// What `ps` shows.
    Look,
    /// Pausing, resuming, extending and removing.
    Manage,
    /// Commands, jobs, files and ports. A shim gives it only to the person that it was started for.
    Use,
}

/// The ids with which a process connected, as the kernel tells them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Credentials {
    /// Its user.
    pub uid: u32,
    /// Its group.
    pub gid: u32,
    /// Its supplementary groups.
    pub groups: Vec<u32>,
}

impl Credentials {
    /// Whether the process is in this group.
    pub fn is_in(&self, group: u32) -> bool {
        self.gid == group || self.groups.contains(&group)
    }
}

/// The most that one person can hold without sudo.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct UserLimits {
    /// Sandboxes at once.
    pub sandboxes: u32,
    /// Bytes of memory, for each sandbox.
    pub memory: u64,
    /// Cores, for each.
    pub cpus: f64,
    /// Processes and threads, for each.
    pub pids: u32,
    /// Bytes of disk, for each.
    pub disk: u64,
    /// Bytes in all their cached images.
    pub images: u64,
}

/// On a sandbox that was made without sudo, the uid of the person who made it.
pub const OWNER_LABEL: &str = "outgate.owner";
/// On the same sandboxes, the name. A quarantine by name then also covers the next of that name.
pub const NAME_LABEL: &str = "outgate.name";

/// On a sandbox of `outgate serve`, the name of the key that made it.
pub const KEY_LABEL: &str = "e2b.key";

/// The person whose sandbox has these labels, if it was made without sudo.
pub fn owner_of(labels: &Labels) -> Option<u32> {
    labels.get(OWNER_LABEL)?.parse().ok()
}

/// Tells the records of one person's sandboxes from others, without parsing them.
pub struct OwnRecords([String; 2]);

impl OwnRecords {
    /// For the person with this uid.
    pub fn of(uid: u32) -> Self {
        // A quote inside a JSON string has a backslash before it, so these match only a real key.
        Self(['{', ','].map(|before| format!(r#"{before}"{OWNER_LABEL}":"{uid}""#)))
    }

    /// Whether a line of the journal is one of them.
    pub fn include(&self, line: &str) -> bool {
        self.0.iter().any(|label| line.contains(label))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_the_label_itself_makes_a_record_ones_own() {
        let own = OwnRecords::of(100);
        let quoted = r#"{"outgate.owner":"100"},"outgate.owner":"100""#;
        for (record, is_own) in [
            (json!({"labels": {OWNER_LABEL: "100"}}), true),
            (json!({"labels": {"a": "b", OWNER_LABEL: "100"}}), true),
            (json!({"labels": {OWNER_LABEL: "1000"}}), false),
            (json!({"labels": {"a,\"outgate.owner": "100"}}), false),
            (json!({"labels": {"docker.label.outgate.owner": "100"}}), false),
            (json!({"labels": {"a": quoted}, "path": quoted}), false),
        ] {
            assert_eq!(own.include(&record.to_string()), is_own, "{record}");
        }
    }
}

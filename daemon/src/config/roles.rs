//! The `roles` and `user_limits` sections of the config.

use std::num::NonZeroU32;
use std::path::Path;

use nix::unistd::Group;
use outgate_api::roles::{Role, UserLimits};
use outgate_api::{broker, control};
use outgate_common::socket;
use serde::Deserialize;

use super::values::{Size, number};
use crate::error::{Error, Step};

/// The group of each role, by name or by number.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct RoleGroups {
    admin: Option<String>,
    approver: Option<String>,
    pub(crate) user: Option<String>,
    auditor: Option<String>,
}

/// `user_limits` as it is written.
#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct LimitsSection {
    #[serde(deserialize_with = "number")]
    sandboxes: Option<NonZeroU32>,
    memory: Option<Size>,
    #[serde(deserialize_with = "number")]
    cpus: Option<f64>,
    #[serde(deserialize_with = "number")]
    pids: Option<NonZeroU32>,
    disk: Option<Size>,
    images: Option<Size>,
}

/// The roles in force. Without any, the gateway is root's alone.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Roles {
    /// Those of `roles`.
    groups: Vec<(Role, u32)>,
    /// That of `group`, which is an admin's too.
    socket_group: Option<u32>,
}

impl Roles {
    pub(super) fn of(roles: &RoleGroups, group: Option<&str>) -> Result<Self, Error> {
        let RoleGroups { admin, approver, user, auditor } = roles;
        let named = [
            (Role::Admin, admin),
            (Role::Approver, approver),
            (Role::User, user),
            (Role::Auditor, auditor),
        ];
        let find = |(role, name): (Role, &Option<String>)| {
            let id = group_id(name.as_ref()?, &format!(", which `roles.{role}` names"));
            Some(id.map(|id| (role, id)))
        };
        Ok(Self {
            groups: named.into_iter().filter_map(find).collect::<Result<_, _>>()?,
            socket_group: group.map(|name| group_id(name, "")).transpose()?,
        })
    }

    /// Each group that has a role.
    pub(crate) fn all(&self) -> impl Iterator<Item = (Role, u32)> {
        self.groups.iter().copied().chain(self.socket_group.map(|id| (Role::Admin, id)))
    }

    /// Lets those who may have a role connect. A file has one group, so with `roles` that is anyone,
    /// and the daemon turns the others away.
    pub(crate) fn open_sockets(&self, runtime_dir: &Path) -> Result<(), Error> {
        [control::SOCKET, broker::SOCKET].into_iter().try_for_each(|name| {
            let path = runtime_dir.join(name);
            let opened = match self.groups.is_empty() {
                true => socket::set_group(&path, self.socket_group),
                false => socket::open_to_all(&path),
            };
            opened.step(format!("set who may connect to {}", path.display()))
        })
    }
}

impl LimitsSection {
    pub(super) fn resolve(self) -> anyhow::Result<UserLimits> {
        let size = |given: Option<Size>, usual| given.map_or(usual, |size| size.0);
        let limits = UserLimits {
            sandboxes: self.sandboxes.map_or(8, u32::from),
            memory: size(self.memory, 8 << 30),
            cpus: self.cpus.unwrap_or(4.0),
            pids: self.pids.map_or(4096, u32::from),
            disk: size(self.disk, 16 << 30),
            images: size(self.images, 16 << 30),
        };
        for (holds, key, least) in [
            (limits.memory >= 8 << 20, "memory", "8 MiB"),
            (limits.cpus >= 0.01, "cpus", "0.01"),
            (limits.pids >= 2, "pids", "2"),
            (limits.disk >= 16 << 20, "disk", "16 MiB"),
        ] {
            anyhow::ensure!(holds, "`user_limits.{key}` is below the {least} that a sandbox needs");
        }
        Ok(limits)
    }
}

fn group_id(name: &str, origin: &str) -> Result<u32, Error> {
    let by_name = Group::from_name(name).step("look the group up")?.map(|it| it.gid.as_raw());
    let id = by_name.or(name.parse().ok());
    id.ok_or_else(|| Error::Config(format!("there is no group {name:?}{origin}")))
}

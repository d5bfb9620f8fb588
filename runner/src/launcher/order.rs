//! What a person may ask for without sudo, and the sandbox that it makes.
//!
//! An [`Order`] is an allowlist. It has no field for a root folder, a kernel, a snapshot, an owner or
//! a gateway, and the spec is built from nothing else. A new option reaches users only by being added here.

use std::ffi::OsString;
use std::path;
use std::time::Duration;

use outgate_api::broker::Admission;
use outgate_api::control::{Attachment, Layer, Network};
use outgate_api::record::Labels;
use outgate_api::roles::{NAME_LABEL, OWNER_LABEL, UserLimits};
use outgate_api::secret::Secret;
use outgate_common::text;
use serde::{Deserialize, Serialize};

use super::{own_folder, policy};
use crate::disk;
use crate::error::{During, Error};
use crate::image::Cache;
use crate::spec::{Given, Mount, Publish, Runtime, SandboxSpec};
use crate::user::User;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Order {
    name: String,
    policy: Vec<Layer>,
    labels: Labels,
    secrets: Vec<Secret>,
    network: Option<String>,
    one_command: bool,
    runtime: Runtime,
    /// Its name in the person's own cache.
    image: Option<String>,
    read_only: bool,
    mounts: Vec<Mount>,
    publish: Vec<Publish>,
    env: Vec<(OsString, OsString)>,
    disk: Option<u64>,
    ttl: Option<Duration>,
    idle: Option<Duration>,
    timeout: Option<Duration>,
    given: Given,
    /// The daemon's binary reads this, and may be of a version that has no notes.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    note: String,
}

impl Order {
    /// What the client sends for `spec`.
    pub(crate) fn of(spec: &SandboxSpec) -> Result<Self, Error> {
        needs_no_root(spec.rootfs.is_none() || spec.image.is_some(), "--rootfs")?;
        needs_no_root(spec.snapshot.is_none(), "a snapshot")?;
        let absolute = |mount: &Mount| {
            let source = path::absolute(&mount.source).during("find the working folder")?;
            Ok(Mount { source, ..mount.clone() })
        };
        let Attachment { policy, labels, secrets, network, one_command, .. } =
            spec.attachment.clone();
        Ok(Self {
            name: spec.name.clone(),
            policy,
            labels,
            secrets,
            network: network.map(|network| network.name),
            one_command,
            runtime: spec.runtime,
            image: spec.image_name.clone(),
            read_only: spec.read_only,
            mounts: spec.mounts.iter().map(absolute).collect::<Result<_, Error>>()?,
            publish: spec.publish.clone(),
            env: spec.env[spec.image_env().len()..].into(),
            disk: spec.disk,
            ttl: spec.ttl,
            idle: spec.idle,
            timeout: spec.timeout,
            given: spec.given.clone(),
            note: spec.note.clone(),
        })
    }

    /// Mounts and ports are checked later, by opening them with the person's ids.
    pub(super) fn into_spec(self, admission: &Admission) -> Result<SandboxSpec, Error> {
        let Admission { credentials, limits, state_dir, .. } = admission;
        needs_no_root(!self.runtime.is_vm(), "a microVM")?;
        within("the number of mounts", self.mounts.len(), MAX_MOUNTS)?;
        within("the number of published ports", self.publish.len(), MAX_PUBLISHED)?;
        policy::check(&self.policy, admission)?;
        self.labels.keys().try_for_each(|key| check_label(key))?;

        let mut spec = SandboxSpec::new(self.name.clone());
        let own = [(OWNER_LABEL, credentials.uid.to_string()), (NAME_LABEL, self.name)];
        spec.attachment = Attachment {
            policy: self.policy,
            labels: self.labels.into_iter().chain(own.map(|(key, it)| (key.into(), it))).collect(),
            secrets: self.secrets.into_iter().map(own_secret).collect::<Result<_, _>>()?,
            network: self.network.map(|name| Network {
                name: format!("uid-{}.{name}", credentials.uid),
                aliases: Vec::new(),
            }),
            one_command: self.one_command,
            ..Attachment::default()
        };
        spec.owner = User { uid: credentials.uid, gid: credentials.gid };
        spec.unprivileged = Some(credentials.clone());
        spec.state_dir.clone_from(state_dir);
        (spec.runtime, spec.read_only, spec.env) = (self.runtime, self.read_only, self.env);
        (spec.mounts, spec.publish) = (self.mounts, self.publish);
        (spec.ttl, spec.idle, spec.timeout) = (self.ttl, self.idle, self.timeout);
        if let Some(name) = &self.image {
            let found = Cache::open(&own_folder(admission)).and_then(|cache| cache.find(name));
            let image = found.map_err(|error| Error::Reported(error.to_string()))?;
            let missing = || Error::Invalid(format!("the image {name:?} is not in your cache"));
            spec.use_image(&image.ok_or_else(missing)?);
        }
        (spec.image_name, spec.note) = (self.image, self.note);
        match self.given.plain_user {
            true => spec.choose_plain_user()?,
            false => spec.choose_user(self.given.user.as_deref())?,
        }
        set_limits(&mut spec, &self.given, self.disk, limits)?;
        spec.workdir = self.given.workdir.unwrap_or(spec.workdir);
        spec.validate().map(|()| spec)
    }
}

/// A default gives way to the operator's limit, and a flag above that is refused.
fn set_limits(
    spec: &mut SandboxSpec,
    given: &Given,
    disk: Option<u64>,
    limits: &UserLimits,
) -> Result<(), Error> {
    fn choose<T: PartialOrd + Copy>(
        (key, given): (&str, Option<T>),
        (usual, most): (T, T),
        show: fn(T) -> String,
    ) -> Result<T, Error> {
        match given {
            None => Ok(if usual < most { usual } else { most }),
            Some(given) if given <= most => Ok(given),
            Some(_) => Err(Error::Invalid(format!(
                "--{key} is above {}, which is the operator's `user_limits.{key}`",
                show(most)
            ))),
        }
    }
    spec.memory = choose(("memory", given.memory), (spec.memory, limits.memory), text::size)?;
    spec.cpus = choose(("cpus", given.cpus), (spec.cpus, limits.cpus), |it| it.to_string())?;
    spec.pids = choose(("pids", given.pids), (spec.pids, limits.pids), |it| it.to_string())?;
    if spec.read_only && disk.is_none() {
        return Ok(());
    }
    let room = disk::room(&spec.state_dir).during("measure the state folder")?;
    let size = choose(("disk", disk), (disk::default_size(room), limits.disk), text::size)?;
    if disk.is_some() && size > room {
        let room = text::size(room);
        return Err(Error::Invalid(format!("--disk is above the {room} that the host can spare")));
    }
    // A blank disk is kept for each size, so there must be few sizes.
    spec.disk = Some(1 << size.max(1).ilog2());
    Ok(())
}

fn check_label(key: &str) -> Result<(), Error> {
    // The ECS export writes a dot as an underscore.
    let dotted = key.replace('_', ".");
    if RESERVED_PREFIXES.iter().any(|it| dotted.starts_with(it)) || RESERVED_LABELS.contains(&key) {
        return Err(Error::Invalid(format!("the label {key:?} is one that Outgate sets itself")));
    }
    Ok(())
}

/// A secret whose value the person has.
fn own_secret(secret: Secret) -> Result<Secret, Error> {
    needs_no_root(secret.host.is_some() && secret.value.is_some(), "a secret of the config")?;
    Ok(Secret { file: None, command: None, lifetime: None, ..secret })
}

fn needs_no_root(holds: bool, what: &'static str) -> Result<(), Error> {
    if holds { Ok(()) } else { Err(Error::OnlyForRoot(what)) }
}

fn within(what: &str, count: usize, most: usize) -> Result<(), Error> {
    if count > most {
        return Err(Error::Invalid(format!("without sudo, {what} is at most {most}")));
    }
    Ok(())
}

/// Those of our own, and those by which containers and pods are known.
const RESERVED_PREFIXES: [&str; 4] = ["outgate.", "docker.", "oci.", "cni."];
const RESERVED_LABELS: [&str; 3] = ["namespace", "pod", "uid"];
/// Each takes a user namespace and a search.
const MAX_MOUNTS: usize = 64;
/// Each can take 512 threads of the shim.
const MAX_PUBLISHED: usize = 16;

//! The packages of this very binary, installed in a private overlay of the machine.

use std::ffi::CString;
use std::fs;
use std::path::Path;

use rustix::mount::{MountFlags, mount};

use crate::support::engine::private_mounts;
use crate::support::*;

/// One test, since making the packages is most of its cost.
#[test]
fn each_package_does_the_main_job_without_the_checkout() -> Result<()> {
    let maker = lab()?;
    let script = maker.host().command(format!("{CHECKOUT}/scripts/package"));
    let made = script.args(["--fast", OUTGATE]).arg(maker.path("made")).read()?;
    let (deb, tarball) = made.trim().split_once('\n').context("two packages")?;

    // On a thread of its own, whose mounts no later test inherits.
    let trial = || {
        overlay_the_machine(&maker)?;
        the_deb_installs(deb)?;
        the_completions_and_man_pages_work()?;
        does_the_main_job("/usr/bin/outgate")?;
        an_upgrade_keeps_the_config_and_reloads_the_unit(deb)?;
        removal_keeps_the_config_and_a_purge_only_the_journal()?;
        the_tarball_installs(tarball)?;
        does_the_main_job("/usr/local/bin/outgate")
    };
    std::thread::scope(|scope| scope.spawn(trial).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

#[test]
fn completions_need_no_valid_config_but_a_known_shell() -> Result<()> {
    let lab = lab()?;
    fs::write(lab.path("config.yaml"), "nonsense: [")?;
    for shell in ["bash", "elvish", "fish", "powershell", "zsh"] {
        assert_contains(&lab.outgate().args(["completions", shell]).read()?, "quarantine");
    }
    let refusal = lab.outgate().args(["completions", "csh"]).output()?;
    assert_eq!(refusal.status.code(), Some(2));
    assert_contains(&String::from_utf8(refusal.stderr)?, "bash, elvish, fish");
    Ok(())
}

/// Whatever dpkg writes from here on is in memory, and systemd is a script that takes notes.
fn overlay_the_machine(lab: &Lab) -> Result<()> {
    private_mounts()?;
    for name in ["usr", "var"] {
        let (upper, work) = (format!("/run/{name}.upper"), format!("/run/{name}.work"));
        [&upper, &work].into_iter().try_for_each(fs::create_dir)?;
        let layers = CString::new(format!("lowerdir=/{name},upperdir={upper},workdir={work}"))?;
        mount("overlay", format!("/{name}"), "overlay", MountFlags::empty(), &*layers)?;
    }
    for folder in [Path::new(OUTGATE).parent().context("a folder")?, Path::new(CHECKOUT)] {
        if folder.exists() && !lab.path("").starts_with(folder) {
            mount("tmpfs", folder, "tmpfs", MountFlags::RDONLY, None)?;
        }
    }
    assert!(!Path::new(OUTGATE).exists());
    sh(r#"mkdir -p /run/systemd/system
        rm -f /usr/bin/systemctl /usr/sbin/policy-rc.d /etc/dpkg/dpkg.cfg.d/*
        printf '#!/bin/sh\necho "$*" >>/run/asked\n' >/usr/bin/systemctl
        chmod +x /usr/bin/systemctl
        dpkg --no-triggers --purge outgate
        rm -rf /etc/outgate /var/lib/outgate /usr/local/bin/outgate /run/asked
        rm -rf /usr/share/containers"#)
    .map(drop)
}

fn the_deb_installs(deb: &str) -> Result<()> {
    let depends = sh(&format!("dpkg-deb --field '{deb}' Depends"))?;
    assert!(depends.starts_with("libc6 (>= ") && depends.contains(", runc"), "{depends}");
    sh(&format!("dpkg --no-triggers --install '{deb}'"))?;

    assert_eq!(asked_of_systemd()?, "daemon-reload\n");
    assert_eq!(sh("dpkg --verify outgate")?, "");
    assert_contains(
        &sh("cat /usr/lib/systemd/system/outgate.service")?,
        "=/usr/bin/outgate daemon",
    );
    assert_eq!(sh(&format!("cat {HOOKS}/outgate*"))?, ANNOTATED_HOOK);
    ships_the_hooks("/usr")?;
    assert_contains(&sh("cat /usr/share/doc/outgate/THIRD-PARTY")?, "==== rustls-");
    let help = sh("outgate daemon --help")?;
    for child in ["worker", "recorder", "exporter"] {
        let (_, option) = help.split_once(&format!("--{child}-uid")).context("an option")?;
        let (_, default) = option.split_once("[default: ").context("a default")?;
        let ids = sh(&format!("id -u outgate-{child}; id -g outgate-{child}"))?;
        assert!(ids.lines().all(|id| default.starts_with(&format!("{id}]"))), "{child}: {ids}");
    }
    Ok(())
}

/// The very files that `cni::podman` tests with Podman, and their command finds this package's binary.
fn ships_the_hooks(prefix: &str) -> Result<()> {
    for (name, tested) in [("outgate", HOOK), ("outgate-annotated", ANNOTATED_HOOK)] {
        assert_eq!(
            fs::read_to_string(format!("{prefix}/share/outgate/podman/{name}.json"))?,
            tested
        );
        let hook = &serde_json::from_str::<serde_json::Value>(tested)?["hook"];
        let args = hook["args"].as_array().context("no args")?.iter().skip(1);
        let words: Vec<_> =
            [&hook["path"]].into_iter().chain(args).map(ToString::to_string).collect();
        assert_contains(&sh(&format!("{} --help", words.join(" ")))?, "createRuntime");
    }
    Ok(())
}

fn the_completions_and_man_pages_work() -> Result<()> {
    let complete = |before: &str, last: &str| {
        let previous = before.rsplit(' ').next().unwrap_or(before);
        sh(&format!(
            "bash -c '. /usr/share/bash-completion/completions/outgate
                COMP_WORDS=({before} {last}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
                _outgate outgate {last} {previous}; echo ${{COMPREPLY[@]}}'"
        ))
    };
    assert_eq!(complete("outgate", "qua")?, "quarantine\n");
    assert_eq!(complete("outgate", "ma")?, "\n");
    assert_eq!(complete("outgate policy", "exp")?, "explain\n");
    assert_eq!(complete("outgate oci-hook", "--off")?, "--offer --offer-all\n");
    assert_eq!(complete("outgate run --runtime", "gv")?, "gvisor\n");

    let page = |name: &str| sh(&format!("zcat /usr/share/man/man1/{name}.1.gz"));
    assert_contains(&page("outgate")?, r"outgate\-policy(1)");
    assert_contains(&page("outgate-policy-explain")?, r"\-\-policy");
    assert_contains(&page("outgate-daemon")?, "OUTGATE_CEILING");
    Ok(())
}

/// With the installed config and the usual folders.
fn does_the_main_job(outgate: &str) -> Result<()> {
    let lab = Lab::builder(outgate).build()?;
    let (_, bad) = (lab.site(GOOD)?, lab.site(BAD)?);
    let fetch = |host: &str| {
        let run = lab.run().with(|run| {
            run.env_remove("OUTGATE_CONFIG").env_remove("OUTGATE_STATE_DIR").current_dir("/")
        });
        run.args(["--allow", GOOD, "--", "curl", "-fsS", &format!("https://{host}/")])
    };
    assert_eq!(fetch(GOOD).read()?, greeting(GOOD));
    assert_contains(&String::from_utf8(fetch(BAD).output()?.stderr)?, &format!("denied {BAD}"));
    assert_eq!(bad.visits().len(), 0);
    assert_contains(&sh(&format!("{outgate} log --denied"))?, BAD);
    Ok(())
}

fn an_upgrade_keeps_the_config_and_reloads_the_unit(deb: &str) -> Result<()> {
    sh("echo 'node: edited' >>/etc/outgate/config.yaml")?;
    sh(&format!("dpkg --no-triggers --install '{deb}'"))?;
    assert_contains(&sh("cat /etc/outgate/config.yaml")?, "node: edited");
    let asked = "daemon-reload\nis-active --quiet outgate.service\nreload outgate.service\n";
    assert_eq!(asked_of_systemd()?, asked);
    Ok(())
}

fn removal_keeps_the_config_and_a_purge_only_the_journal() -> Result<()> {
    sh(&format!(
        "mkdir -p /var/lib/outgate/ca \"$(dirname {ENABLED})\"; touch /var/lib/outgate/ca/key.pem
         echo 'allow: []' >/etc/outgate/policies/mine.yaml
         ln -sf /usr/lib/systemd/system/outgate.service {ENABLED}
         install /bin/true /usr/bin/podman
         dpkg --no-triggers --remove outgate"
    ))?;
    assert_eq!(asked_of_systemd()?, "stop outgate-serve.service outgate.service\ndaemon-reload\n");
    assert!(!Path::new("/usr/bin/outgate").exists());
    sh("test -f /etc/outgate/config.yaml; test -f /var/lib/outgate/ca/key.pem")?;

    let hooks = || sh(&format!("cat {HOOKS}/outgate*"));
    assert_eq!(hooks()?, ANNOTATED_HOOK, "its containers would start unguarded");

    sh("dpkg --no-triggers --purge outgate")?;
    assert_eq!(hooks()?, ANNOTATED_HOOK);
    assert_eq!(sh("find /etc/outgate -type f")?, "/etc/outgate/policies/mine.yaml\n");
    assert_eq!(sh("ls -A /var/lib/outgate")?, "audit\n");
    assert_contains(&sh("cat /var/lib/outgate/audit/*.jsonl")?, BAD);
    assert_fails(fs::symlink_metadata(ENABLED), "No such file");
    Ok(())
}

/// As `docs/install.md` says.
fn the_tarball_installs(tarball: &str) -> Result<()> {
    sh(&format!(
        "rm -r /var/lib/outgate
         tar -xf '{tarball}' -C /usr/local --strip-components=1 --no-overwrite-dir
         systemd-sysusers outgate.conf
         install -D -m 644 /usr/local/share/doc/outgate/examples/config.yaml /etc/outgate/config.yaml
         test -f /usr/local/lib/systemd/system/outgate.service
         test -f /usr/local/share/man/man1/outgate-run.1.gz"
    ))?;
    ships_the_hooks("/usr/local")
}

/// Since the last call.
fn asked_of_systemd() -> Result<String> {
    sh("cat /run/asked; rm /run/asked")
}

/// Runs a script in this thread's mounts, with no network.
fn sh(script: &str) -> Result<String> {
    let shell = outgate_lab::Namespace::new()?.command("sh").args(["-ec", script]);
    let shell = shell.with(|shell| shell.env_clear().current_dir("/"));
    Ok(shell.env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin").read()?)
}

const CHECKOUT: &str = env!("CARGO_MANIFEST_DIR");
const HOOKS: &str = "/usr/share/containers/oci/hooks.d";
const HOOK: &str = include_str!("../../deploy/podman/outgate.json");
const ANNOTATED_HOOK: &str = include_str!("../../deploy/podman/outgate-annotated.json");
const ENABLED: &str = "/etc/systemd/system/multi-user.target.wants/outgate.service";

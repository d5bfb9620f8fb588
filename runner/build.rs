//! Builds the sandbox's init as a static program, so that it runs under any root.
//!
//! Stable cargo cannot depend on another crate's program, so a second cargo builds it.

use std::process::Command;
use std::{env, fs};

fn main() {
    println!("cargo::rerun-if-changed=../guest");
    let variable = |name| env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"));
    let (out, target) = (variable("OUT_DIR"), variable("TARGET"));
    let build = format!("{out}/cargo");

    let mut cargo = Command::new(variable("CARGO"));
    cargo.args(["rustc", "--locked", "--package=outgate-guest", "--example=init"]);
    cargo.args(["--profile=init", "--target", &target, "--target-dir", &build]);
    cargo.args(["--", "-Ctarget-feature=+crt-static"]);
    cargo.args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    // Lints, the fuzzer's counters and the flags of the outer build are not for the init.
    cargo.env_remove("RUSTC_WORKSPACE_WRAPPER").env("CARGO_ENCODED_RUSTFLAGS", "");
    assert!(
        cargo.status().expect("cannot start cargo").success(),
        "cannot build the sandbox's init; it needs the static C library \
         (libc6-dev on Debian and Ubuntu, glibc-static on Fedora)"
    );
    fs::copy(format!("{build}/{target}/init/examples/init"), format!("{out}/guest-init"))
        .expect("cannot copy the init");
}

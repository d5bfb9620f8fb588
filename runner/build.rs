//! Builds the sandbox's init as a static program, so that it runs under any root.

use std::env;
use std::path::Path;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=init");
    println!("cargo::rerun-if-changed=../ebpf/src/wire/addresses.rs");
    let variable = |name| env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"));

    let mut rustc = Command::new(variable("RUSTC"));
    rustc.args(["init/main.rs", "--crate-name=init", "--edition=2024"]);
    rustc.args(["--target", &variable("TARGET"), "-Ctarget-feature=+crt-static"]);
    rustc.args(["-Copt-level=s", "-Cpanic=abort", "-Cstrip=symbols"]);
    rustc.arg("-o").arg(Path::new(&variable("OUT_DIR")).join("init"));
    if let Ok(linker) = env::var("RUSTC_LINKER") {
        rustc.arg(format!("-Clinker={linker}"));
    }

    let status = rustc.status().expect("cannot start rustc");
    assert!(
        status.success(),
        "cannot build the sandbox's init; it needs the static C library \
         (libc6-dev on Debian and Ubuntu, glibc-static on Fedora)"
    );
}

//! Compiles the C programs, which the library embeds.

use std::env;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

fn main() -> ExitCode {
    println!("cargo::rerun-if-changed=bpf");
    println!("cargo::rerun-if-env-changed=CLANG");
    if ["datapath", "socket_hook"].into_iter().all(compile) {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}

fn compile(name: &str) -> bool {
    let clang = env::var("CLANG").unwrap_or_else(|_| "clang".into());
    let object =
        PathBuf::from(env::var_os("OUT_DIR").unwrap_or_default()).join(format!("{name}.o"));
    let compiled = Command::new(&clang)
        .args(["-target", "bpfel", "-mcpu=v3", "-O2", "-g", "-Wall", "-Wextra"])
        .args(["-Wno-missing-field-initializers", "-fdebug-compilation-dir=."])
        // Debian keeps <asm/types.h> here, where clang looks only when it builds for the host.
        .arg(format!("-I/usr/include/{}-linux-gnu", env::consts::ARCH))
        .args(["-c", &format!("bpf/{name}.c"), "-o"])
        .arg(object)
        .status();
    match compiled {
        Ok(status) if status.success() => return true,
        Ok(_) => eprintln!("{clang} failed; it needs the kernel's headers (linux-libc-dev)"),
        Err(error) => eprintln!("cannot run {clang}: {error}; install clang 14+, or set CLANG"),
    }
    false
}

//! Programs that tests make.
//!
//! Another process writes each. Were the file open in this one, a program that another test is
//! starting could inherit it for a moment, and the kernel does not execute a file that has a writer.

use std::fs;
use std::path::Path;

use aya::programs::SchedClassifier;
use aya::{Ebpf, EbpfLoader};

use super::{Context, Lab, Result};

/// Makes a shell script that anyone may run.
pub(crate) fn script(lab: &Lab, path: impl AsRef<Path>, body: &str) -> Result<()> {
    let write = r#"printf '#!/bin/sh\n%s\n' "$0" > "$1" && chmod 755 "$1""#;
    Ok(lab.host().command("sh").args(["-c", write, body]).arg(path.as_ref()).read().map(drop)?)
}

/// Makes a copy that anyone may run.
pub(crate) fn copy(lab: &Lab, from: impl AsRef<Path>, to: impl AsRef<Path>) -> Result<()> {
    Ok(lab.host().command("install").args([from.as_ref(), to.as_ref()]).read().map(drop)?)
}

/// Somebody else's eBPF program, which passes every packet.
pub(crate) fn foreign_filter(lab: &Lab) -> Result<Ebpf> {
    let (source, object) = (lab.path("pass.c"), lab.path("pass.o"));
    fs::write(
        &source,
        r#"__attribute__((section("classifier"))) int pass(void *s) { return 0; }"#,
    )?;
    let clang = lab.host().command("clang").args(["-target", "bpf", "-O2", "-c", "-o"]);
    clang.args([&object, &source]).read()?;
    Ok(EbpfLoader::new().btf(None).load_file(object)?)
}

/// Loads a [`foreign_filter`] into the kernel.
pub(crate) fn load(filter: &mut Ebpf) -> Result<&mut SchedClassifier> {
    let pass: &mut SchedClassifier =
        filter.program_mut("pass").context("no program")?.try_into()?;
    pass.load()?;
    Ok(pass)
}

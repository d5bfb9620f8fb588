//! The merge of a mount's changes with the host's.

use std::fs::File;

use super::{INIT, ROOT, Yard, explain};
use crate::Mount;
use crate::files::mount::Copied;

/// Copies `host` to `guest`, runs `script`, and merges. Gives the notes.
fn round_trip(yard: &Yard, writable: bool, script: &str) -> Result<Vec<String>, String> {
    let mount = Mount { source: yard.path("host"), destination: "/work".into(), writable };
    let inner = Mount { destination: "/work/way/inner".into(), ..mount.clone() };
    let mut archive = Vec::new();
    let (copied, _) = Copied::send(&mount, ROOT, &mut archive).unwrap();
    assert!(yard.guest_unpack(&archive, "guest"));
    yard.sh(script);
    let summary = copied.bring_back(&yard.guest_pack("guest")[..], &[mount, inner]);
    summary.map(|summary| summary.notes).map_err(explain)
}

/// The host's files, with the random part of a name that was set aside taken out.
fn host_files(yard: &Yard) -> String {
    let files = yard.files("host");
    let mut parts = files.split(".outgate-");
    let first = parts.next().unwrap().to_owned();
    parts.fold(first, |text, part| text + "~" + &part[8..])
}

#[test]
fn each_side_keeps_its_changes() {
    for (script, expected, notes) in [
        ("echo 1 >guest/f; mkdir guest/n; echo 2 >guest/n/n", "d/g:0 f:1 n/n:2", 0),
        ("echo 1 >guest/f; touch -r host/f guest/f", "d/g:0 f:1", 0),
        ("rm -r guest/d", "f:0", 0),
        ("mv guest/d guest/e", "e/g:0 f:0", 0),
        ("cd guest; rm -r d f; mkdir f; echo 1 | tee d f/g", "d:1 f/g:1", 0),
        ("echo h | tee host/f host/n; rm -r host/d", "f:h n:h", 0),
        ("echo h >host/f; touch guest/f", "d/g:0 f:h", 0),
        ("echo 1 | tee host/f guest/f", "d/g:0 f:1", 0),
        ("rm -r guest/d; echo h >host/d/n", "d/n:h f:0", 0),
        ("rm -r host/d; echo 1 >guest/d/g", "d/g:1 f:0", 0),
        ("mkdir -p guest/way/inner; echo 1 >guest/way/inner/f", "d/g:0 f:0", 0),
        ("rm guest/f; echo h >host/f", "d/g:0 f:h", 1),
        ("echo 1 >guest/f; echo h >host/f", "d/g:0 f~:1 f:h", 1),
        ("mkdir guest/n; echo 1 >guest/n/f; echo h >host/n", "d/g:0 f:0 n~/f:1 n:h", 1),
        ("mv host/d out; ln -s ../out host/d; echo 1 >guest/d/g", "d~/g:1 f:0", 1),
    ] {
        let yard = Yard::with("mkdir -p host/d; echo 0 | tee host/f host/d/g");
        let said = round_trip(&yard, true, script).unwrap();
        assert_eq!((&*host_files(&yard), said.len()), (expected, notes), "{script}: {said:?}");
    }
}

#[test]
fn modes_come_back_and_an_untouched_file_is_not_rewritten() {
    let yard =
        Yard::with("mkdir -p host/d; touch host/f host/same; chown 7 host/f; ln host/same twin");
    round_trip(&yard, true, "chmod 4711 guest/f; chmod 710 guest/d").unwrap();
    assert_eq!(yard.sh("stat -c %a:%u host/f host/d; stat -c %h twin"), "711:7\n710:0\n2\n");
}

#[test]
fn a_single_file_is_merged_too() {
    let yard = Yard::with("echo 0 >host");
    round_trip(&yard, true, "echo 1 >guest").unwrap();
    assert_eq!(yard.sh("cat host"), "1\n");
    round_trip(&yard, true, "echo 2 >guest; echo h >host").unwrap();
    assert_eq!(yard.sh("cat host host.outgate-*"), "h\n2\n");
}

#[test]
fn a_read_only_or_replaced_mount_does_not_come_back() {
    let yard = Yard::with("mkdir host; echo 0 >host/f");
    round_trip(&yard, false, "echo 1 >guest/f").unwrap();
    let error = round_trip(&yard, true, "rm -r guest; ln -s / guest").unwrap_err();
    assert!(error.contains("the sandbox replaced it"), "{error}");
    assert_eq!(host_files(&yard), "f:0");
}

#[test]
fn what_the_sandbox_cannot_read_is_not_taken_for_deleted() {
    let yard = Yard::with("mkdir -p host/d; echo 0 | tee host/f host/d/g");
    let mount = Mount { source: yard.path("host"), destination: "/work".into(), writable: true };
    let (copied, _) = Copied::send(&mount, ROOT, Vec::new()).unwrap();
    yard.sh(&format!(
        "cp -a host guest; cp {INIT} init; chmod 0 guest/d guest/f
         setpriv --reuid 4321 ./init pack guest >archive"
    ));
    let summary = copied.bring_back(File::open(yard.path("archive")).unwrap(), &[]).unwrap();
    assert_eq!((&*host_files(&yard), summary.notes.len()), ("d/g:0 f:0", 2));
}

//! What a copy keeps, where it lands, and whose rights it has.

use super::{PERSON, ROOT, Yard, explain};
use crate::User;
use crate::files::pack;

fn packed(yard: &Yard, source: &str, owner: User) -> Result<Vec<u8>, String> {
    let mut archive = Vec::new();
    pack(&yard.path(source), owner, &mut archive).map_err(explain).map(|_| archive)
}

#[test]
fn a_tree_survives_the_way_in_and_out() {
    let yard = Yard::with(
        r#"mkdir -p a/empty a/shut; cd a; head -c 200000 /dev/urandom >big; : >shut/nothing
        for name in ' ' -rf 'é' "$(printf 'a\nb\377\033')" "$(printf %0255d 0)"; do echo x >"./$name"; done
        ln -s /etc/passwd absolute; ln -s ../gone dangling
        chmod 751 big; touch -d '1960-01-01 00:00:00.5' big; touch -d 2001-02-03 shut; chmod 555 shut"#,
    );
    assert!(yard.guest_unpack(&packed(&yard, "a", ROOT).unwrap(), "b"));
    let summary = yard.receive(&yard.guest_pack("b"), "b", "c", ROOT).unwrap();
    assert_eq!((summary.entries, summary.bytes), (12, 200_010));

    let list = "find . -type l -printf '%p %l\n' -o -printf '%p %y %m %T@\n' | sort";
    assert_eq!(yard.sh(&format!("cd c; {list}")), yard.sh(&format!("cd a; {list}")));
    yard.sh("diff -r --no-dereference a c");
}

#[test]
fn a_copy_lands_where_cp_would_put_it() {
    for (source, destination, expected) in [
        ("src", "to", "old:0 src/f:1"),
        ("src/.", "to", "f:1 old:0"),
        ("src", "to/new", "new/f:1 old:0"),
        ("src/f", "to/", "f:1 old:0"),
        ("src/f", "to/old", "old:1"),
    ] {
        let yard = || Yard::with("mkdir src to; echo 1 >src/f; echo 0 >to/old");
        let (inward, outward) = (yard(), yard());
        assert!(inward.guest_unpack(&packed(&inward, source, ROOT).unwrap(), destination));
        outward.receive(&outward.guest_pack(source), source, destination, ROOT).unwrap();
        assert_eq!([inward.files("to"), outward.files("to")], [expected; 2], "{source}");
    }
}

#[test]
fn special_files_are_left_out_with_a_note() {
    let yard = Yard::with("mkdir a; mkfifo a/pipe; echo 1 >a/f");
    let sent = pack(&yard.path("a"), ROOT, Vec::new()).unwrap();
    let received = yard.receive(&yard.guest_pack("a"), "a", "b", ROOT).unwrap();
    for summary in [sent, received] {
        assert!(summary.notes[0].ends_with("pipe\" is a device, socket or pipe: left out"));
    }
    assert_eq!(yard.sh("ls -A b"), "f\n");
}

#[test]
fn root_has_only_the_rights_of_the_person() {
    let yard = Yard::with(
        "mkdir a mine theirs; chown 4321 mine; echo open >a/f; echo hush >a/g; chmod 640 a/g",
    );
    let mut archive = Vec::new();
    let refusal = pack(&yard.path("a"), PERSON, &mut archive).map_err(explain).unwrap_err();
    assert!(refusal.contains("a/g\": permission denied"), "{refusal}");
    let archive = archive.escape_ascii().to_string();
    assert!(archive.contains("open") && !archive.contains("hush"));

    let archive = yard.guest_pack("a");
    assert!(yard.receive(&archive, "a", "theirs", PERSON).unwrap_err().contains("denied"));
    yard.receive(&archive, "a", "mine", PERSON).unwrap();
    assert_eq!(yard.sh("ls -A theirs; stat -c %u:%g mine/a mine/a/g"), "4321:4321\n4321:4321\n");
}

#[test]
fn a_transfer_cut_at_any_byte_changes_nothing() {
    let yard = Yard::with("mkdir -p a/d b; echo new | tee a/f a/d/g; echo old >b/f");
    let archive = yard.guest_pack("a");
    for length in 0..archive.len() {
        let error = yard.receive(&archive[..length], "a/.", "b", ROOT).unwrap_err();
        assert!(error.contains("cut short"), "{error}");
    }
    assert_eq!(yard.sh("ls -A b; cat b/f"), "f\nold\n");

    let file = yard.guest_pack("a/f");
    assert!(!yard.guest_unpack(&file[..file.len() - 1], "b"));
    assert_eq!(yard.sh("ls -A b; cat b/f"), "f\nold\n");
}

#[test]
fn version_1_of_the_format_stays_as_it_is() {
    let yard = Yard::with("mkdir -m 755 d; printf hi >d/f; chmod 644 d/f; touch -d @0 d/f d");
    let fixture = b"outgate\x01\
        d\0\0\0\x01d\0\0\x01\xed\0\0\0\0\0\0\0\0\
        f\0\0\0\x01f\0\0\x01\xa4\0\0\0\0\0\0\0\0\0\0\0\x02hi\0\0\0\0)";
    assert_eq!(yard.guest_pack("d"), fixture);
    assert_eq!(packed(&yard, "d", ROOT).unwrap(), fixture);
}

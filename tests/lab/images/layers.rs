//! What layers do to a root, and what they cannot do beyond it.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use tar::EntryType;

use super::build::{Image, Tar, blob_path};
use super::*;

fn pull_layers(lab: &Lab, layers: impl IntoIterator<Item = Tar>) -> Result<Command> {
    Ok(pull(lab, &Image::new(json!({}), layers).write(&lab.path("layout"))?))
}

fn unpacked(lab: &Lab, pull: Command) -> Result<PathBuf> {
    let image: Value = serde_json::from_str(&pull.arg("--json").read()?)?;
    let id = image["id"].as_str().context("no id")?.replace("sha256:", "");
    Ok(lab.path(format!("state/images/v1/ids/{id}/root")))
}

#[test]
fn whiteouts_hide_lower_layers_only() -> Result<()> {
    let lab = lab()?;
    let files = |paths: &str| paths.split(' ').fold(Tar::new(), |tar, path| tar.file(path, ""));
    let layers = [
        Tar::busybox()?,
        files("d/kept d/gone d/tree/leaf d/opaque/old d/opaque/sub/old d/was-folder/x d/again"),
        files("d/.wh.gone d/.wh.tree d/opaque/sub/early d/opaque/.wh..wh..opq d/opaque/late"),
        files("d/was-folder d/again d/.wh.again"),
    ];
    let image = Image::new(json!({}), layers).write(&lab.path("layout"))?;

    let found = run(&lab, &image).args(["sh", "-c", "cd /d; echo $(find * | sort)"]).read()?;
    assert_eq!(found, "again kept opaque opaque/late opaque/sub opaque/sub/early was-folder\n");
    Ok(())
}

#[test]
fn owners_modes_times_and_hard_links_are_kept_but_not_devices() -> Result<()> {
    let lab = lab()?;
    let layer = Tar::new().entry(EntryType::Regular, "./tool", b"x", |header| {
        header.set_mode(0o6750);
        header.set_uid(12);
        header.set_gid(34);
        header.set_mtime(56);
    });
    let layer = layer.entry(EntryType::Char, "device", b"", |_| {});
    let twin = Tar::new().link(EntryType::Link, "twin", "/tool");
    let root = unpacked(&lab, pull_layers(&lab, [layer, twin])?)?;

    let it = root.join("twin").metadata()?;
    assert_eq!((it.mode(), it.uid(), it.gid(), it.mtime(), it.nlink()), (0o106750, 12, 34, 56, 2));
    assert!(!root.join("device").exists());
    assert_eq!(lab.path("state/images/v1").metadata()?.mode() & 0o777, 0o700);
    Ok(())
}

#[test]
fn no_layer_reaches_outside_its_root() -> Result<()> {
    let lab = lab()?;
    let (outside, canary) = (lab.path("out"), lab.path("out/canary"));
    fs::create_dir(&outside)?;
    fs::write(&canary, "alive")?;
    let before = canary.metadata()?;
    let (absolute, relative) = (outside.to_str().context("not text")?, "../../../../../../out");
    let through = |target| Tar::new().symlink("link", target);

    for target in [absolute, relative] {
        for layer in [
            through(target).file("link/canary", "dead"),
            through(target).file("link/.wh.canary", ""),
            through(target).file("link/.wh..wh..opq", ""),
            through(target).link(EntryType::Link, "stolen", "link/canary"),
            Tar::new().link(EntryType::Link, "stolen", &format!("{target}/canary")),
        ] {
            assert_complains(pull_layers(&lab, [layer])?, "cannot unpack layer 1");
        }
    }
    let climbing = Tar::new().file(&format!("{relative}/canary"), "dead");
    assert_complains(pull_layers(&lab, [climbing])?, "out of the root");
    assert_complains(pull_layers(&lab, [Tar::new().file(".wh...", "")])?, "names no file");

    // The same links work within the root, and one in the last place is replaced, not followed.
    let layer = through(relative).file("out/other", "").file("link/canary", "inside");
    let layer = layer.symlink("last", &format!("{absolute}/canary")).file("last", "replaced");
    let root = unpacked(&lab, pull_layers(&lab, [layer])?)?;
    assert_eq!(fs::read_to_string(root.join("out/canary"))?, "inside");

    let after = canary.metadata()?;
    assert_eq!((after.nlink(), after.mode()), (1, before.mode()));
    assert_eq!(fs::read_to_string(&canary)?, "alive");
    assert_eq!(fs::read_dir(&outside)?.count(), 1);
    Ok(())
}

#[test]
fn a_small_layer_cannot_unpack_past_the_limit() -> Result<()> {
    let lab = lab()?;
    let bomb = || pull_layers(&lab, [Tar::new(), Tar::new().file("zeros", vec![0; 2 << 20])]);
    assert_complains(bomb()?.arg("--image-max-size=1m"), "--image-max-size raises");
    assert!(report(&lab, &["list"])?.is_empty());
    bomb()?.arg("--image-max-size=3m").read()?;
    Ok(())
}

#[test]
fn every_part_is_checked_against_its_digest() -> Result<()> {
    let lab = lab()?;
    let image = Image::new(json!({}), [Tar::new().file("a", "true")]);
    for (part, name) in [
        (&image.manifest, "the manifest"),
        (&image.config, "the configuration"),
        (&image.stored[0], "layer 1"),
    ] {
        let reference = image.write(&lab.path("layout"))?;
        fs::write(lab.path("layout").join(blob_path(part)), [b" ", &part[1..]].concat())?;
        assert_complains(pull(&lab, &reference), &format!("{name} is damaged"));
    }

    // A manifest that pairs this image's id with other files must not poison the cache.
    let mut forged = Image::new(json!({}), [Tar::new().file("a", "fake")]);
    let [own, stolen] = [&forged.config, &image.config].map(|it| super::build::digest(it));
    forged.manifest = String::from_utf8(forged.manifest)?.replace(&own, &stolen).into();
    forged.config.clone_from(&image.config);
    assert_complains(pull(&lab, &forged.write(&lab.path("forged"))?), "layer 1 is damaged");

    let root = unpacked(&lab, pull(&lab, &image.write(&lab.path("layout"))?))?;
    assert_eq!(fs::read_to_string(root.join("a"))?, "true");
    Ok(())
}

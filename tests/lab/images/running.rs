//! What an image says about how to run it, and the files that it can come in.

use std::fs;

use tar::EntryType;

use super::build::{Image, Tar, blob_path, digest, gzip};
use super::*;

#[test]
fn a_command_combines_with_the_entrypoint_as_in_docker() -> Result<()> {
    let lab = lab()?;
    let process = json!({"Entrypoint": ["echo", "entry"], "Cmd": ["default"]});
    let image = Image::new(process, [Tar::busybox()?]).write(&lab.path("layout"))?;

    for (args, printed) in [
        (&[][..], "entry default\n"),
        (&["--", "given"], "entry given\n"),
        (&["--entrypoint", "echo"], "\n"),
        (&["--entrypoint", "", "--", "echo", "alone"], "alone\n"),
    ] {
        assert_eq!(run(&lab, &image).args(args).read()?, printed);
    }
    assert_complains(run(&lab, &image).args(["--entrypoint", ""]), "no command");
    Ok(())
}

#[test]
fn the_images_variables_folder_and_user_hold_unless_flags_differ() -> Result<()> {
    let lab = lab()?;
    let image = |user: &str| {
        let process = json!({
            "Env": ["A=image", "B=b=c"], "WorkingDir": "/made/for/it", "User": user,
            "Cmd": ["sh", "-c", "echo $A $B $PWD $(id -u):$(id -g)"],
        });
        let layer = Tar::busybox()?.file("etc/passwd", "app:x:1200:1300::/:/bin/sh\n");
        Image::new(process, [layer]).write(&lab.path(user))
    };
    let flags = ["--env=A=flag", "--workdir=/tmp", "--user=9"];

    assert_eq!(run(&lab, &image("app")?).read()?, "image b=c /made/for/it 1200:1300\n");
    assert_eq!(run(&lab, &image("root")?).read()?, "image b=c /made/for/it 0:0\n");
    let read_only = run(&lab, &image("root")?).arg("--read-only").read()?;
    assert_eq!(read_only, "image b=c /made/for/it 65532:65532\n");
    assert_complains(run(&lab, &image("ghost")?), "pass --user");
    assert_eq!(run(&lab, &image("ghost")?).args(flags).read()?, "flag b=c /tmp 9:9\n");
    Ok(())
}

#[test]
fn the_images_user_works_in_its_folders_and_a_snapshot_keeps_the_image() -> Result<()> {
    let lab = lab()?;
    let own = |header: &mut tar::Header| {
        header.set_uid(1200);
        header.set_mode(0o755);
    };
    let layer = Tar::busybox()?.file("etc/passwd", "app:x:1200:1300::/home/app:/bin/sh\n");
    let layer = layer.entry(EntryType::Directory, "app", b"", own).entry(
        EntryType::Directory,
        "home/app",
        b"",
        own,
    );
    let process = json!({"User": "app", "WorkingDir": "/app", "Env": ["A=image"]});
    let image = Image::new(process, [layer]).write(&lab.path("layout"))?;
    let cli = |args: &[&str]| outgate(&lab, args).read();

    cli(&["create", "--name", "box", "--ttl", "5m", "--image", &image])?;
    cli(&["exec", "box", "--", "sh", "-ec", "echo $USER $HOME >made; cp made ~"])?;
    cli(&["snapshot", "box", "made"])?;
    cli(&["rm", "box"])?;
    assert_eq!(report(&lab, &["prune"])?.len(), 0);
    let again =
        run(&lab, "snapshot:made").args(["--", "sh", "-c", "echo $A; cat made ~/made"]).read()?;
    assert_eq!(again, "image\napp /home/app\napp /home/app\n");
    assert_eq!(
        run(&lab, &image).args(["--", "find", "/app", "/home/app"]).read()?,
        "/app\n/home/app\n"
    );
    cli(&["snapshots", "rm", "made"])?;
    Ok(wait_until("the image is pruned", || {
        report(&lab, &["prune"]).is_ok_and(|it| it.len() == 1)
    })?)
}

#[test]
fn an_image_runs_on_the_other_runtimes_too() -> Result<()> {
    let lab = lab()?;
    let image = Image::saying("anywhere")?.write(&lab.path("layout"))?;
    for runtime in [&["--runtime=gvisor", "--gvisor-network=host"][..], &["--runtime=qemu"]] {
        assert_eq!(run(&lab, &image).args(runtime).read()?, "anywhere\n");
    }
    Ok(())
}

#[test]
fn archives_of_every_form_run() -> Result<()> {
    let lab = lab()?;
    let listing = |config: &str, layers: &[String]| {
        json!([{"Config": config, "RepoTags": ["example.com/agent:1"], "Layers": layers}])
            .to_string()
    };
    let layout = |image: &Image| {
        image.layout().iter().fold(Tar::new(), |tar, (path, bytes)| tar.file(path, bytes))
    };

    let image = Image::saying("new")?;
    let layers: Vec<_> = image.stored.iter().map(|it| blob_path(it)).collect();
    let new = layout(&image).file("manifest.json", listing(&blob_path(&image.config), &layers));

    let old = |text| {
        let layer = || Tar::new().file("a", text);
        let image = Image::new(json!({"Cmd": ["cat", "/a"]}), [Tar::busybox()?, layer(), layer()]);
        let config = digest(&image.config).replace("sha256:", "") + ".json";
        let layers = ["0", "1", "2"].map(|it| format!("{it}/layer.tar"));
        let tar = Tar::new().file(&layers[0], &image.plain[0]).file(&layers[1], &image.plain[1]);
        let tar = tar.symlink(&layers[2], "../1/layer.tar").file(&config, &image.config);
        anyhow::Ok(tar.file("manifest.json", listing(&config, &layers)).bytes())
    };

    for (transport, name, bytes, printed) in [
        ("docker-archive", ":example.com/agent:1", new.bytes(), "new\n"),
        ("docker-archive", "", old("old\n")?, "old\n"),
        ("docker-archive", "", gzip(&old("zipped\n")?), "zipped\n"),
        ("oci-archive", ":1", layout(&Image::saying("oci")?).bytes(), "oci\n"),
    ] {
        fs::write(lab.path("saved"), bytes)?;
        let image = format!("{transport}:{}{name}", lab.path("saved").display());
        assert_eq!(run(&lab, &image).read()?, printed);
    }
    Ok(())
}

#[test]
fn a_missing_image_gets_advice() -> Result<()> {
    let lab = lab()?;
    let layout = Image::new(json!({}), [Tar::new()]).write(&lab.path("layout"))?;
    assert_complains(run(&lab, &format!("{layout}:2")), "one of these after the path: [1]");
    assert_complains(run(&lab, &format!("{layout}-not")), "docker save -o");
    assert_complains(run(&lab, &format!("oci:{}", lab.shared().display())), "neither index.json");
    assert_complains(run(&lab, "./saved.tar"), "docker-archive:PATH");
    Ok(())
}

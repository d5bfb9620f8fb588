//! Each user has an image cache of their own, filled with their own rights.

use super::*;
use crate::images::build::{Image, Tar, blob_path};

/// Writes a layout that only `owner` can read.
fn write_for(host: &Host, image: &Image, name: &str, owner: u32) -> Result<String> {
    let reference = image.write(&host.lab.path(name))?;
    let chown = host.lab.host().command("chown").args(["-R", &owner.to_string()]);
    chown.arg(host.lab.path(name)).read()?;
    set_mode(&host.lab.path(name), 0o700).map(|()| reference)
}

#[test]
fn a_user_runs_an_image_that_they_can_read_and_no_other() -> Result<()> {
    let host = Host::new("")?;
    let process = json!({
        "Env": ["A=image", "B=image"], "WorkingDir": "/app", "User": "app",
        "Cmd": ["sh", "-c", "echo $A $B $PWD $(id -u)"],
    });
    let layer = Tar::busybox()?.file("etc/passwd", "app:x:1200:1300::/:/bin/sh\n");
    let own = write_for(&host, &Image::new(process, [layer]), "own", DEV_1.0)?;
    let run = |person, flags: &str| host.cli(person, &format!("run --image {flags}"));
    assert_eq!(run(DEV_1, &own).read()?, "image image /app 1200\n");
    assert_eq!(
        run(DEV_1, &format!("{own} -e B=flag -w /tmp -u root")).read()?,
        "image flag /tmp 0\n"
    );

    let roots = write_for(&host, &Image::saying("root's")?, "roots", 0)?;
    host.root(&format!("image pull {roots}")).read()?;
    refused(run(DEV_1, &roots), "Permission denied");
    refused(run(DEV_2, &own), "Permission denied");
    assert_eq!(host.json(DEV_1, "image list")?[0]["names"], json!([own]));
    assert_eq!(host.json(DEV_2, "image prune")?, json!([]));
    assert_eq!(host.json(DEV_1, "image prune")?[0]["names"], json!([own]));
    assert_contains(&host.root("image list").read()?, &roots);
    // Its files may be setuid, and anyone's.
    refused(host.program(DEV_1, "ls").arg(host.lab.path("state/users")), "Permission denied");
    Ok(())
}

#[test]
fn a_pull_uses_the_users_own_login_and_serves_nobody_else() -> Result<()> {
    let host = Host::new("")?;
    let image = Image::saying("private")?;
    let (manifest, files) = (image.manifest.clone(), image.layout());
    let registry = host.lab.web(host.lab.name("registry.test"), move |request| {
        let digest = request.target().rsplit_once("/blobs/sha256:").map(|(_, hex)| hex);
        match digest.and_then(|hex| files.get(&format!("blobs/sha256/{hex}"))) {
            _ if request.header("authorization") != Some("Basic ZGV2LTE6d29yZA==") => {
                Response::new(401, "").with("WWW-Authenticate", "Basic realm=\"test\"")
            }
            Some(blob) => Response::new(200, blob.clone()),
            None => Response::new(200, manifest.clone()),
        }
    })?;
    let (address, home) = (registry.address(), host.home(DEV_1)?);
    let login = json!({"auths": {address.to_string(): {"auth": "ZGV2LTE6d29yZA=="}}});
    make_file(&home.join("config.json"), (DEV_1.0, DEV_1.0), 0o600, &login.to_string())?;
    let run = |person| {
        let run = host.cli(person, &format!("run --plain-http --image {address}/app:1"));
        run.env("NO_PROXY", "*").env("no_proxy", "*")
    };

    assert_eq!(run(DEV_1).env("DOCKER_CONFIG", &home).read()?, "private\n");
    let asked = registry.requests().len();
    assert_eq!(run(DEV_1).read()?, "private\n");
    assert_eq!(registry.requests().len(), asked);
    refused(run(DEV_2), "cannot get the image");
    Ok(())
}

#[test]
fn a_users_images_are_checked_and_limited() -> Result<()> {
    let host = Host::new("user_limits: {images: 1 MB}\n")?;
    let pull = |name: &str, bytes, is_damaged| {
        let image = Image::new(json!({}), [Tar::new().file(name, payload(bytes))]);
        let reference = write_for(&host, &image, name, DEV_1.0)?;
        if is_damaged {
            fs::write(host.lab.path(name).join(blob_path(&image.stored[0])), "other bytes")?;
        }
        anyhow::Ok(host.cli(DEV_1, &format!("image pull {reference}")))
    };
    refused(pull("damaged", 10, true)?, "was altered");
    let empty = (0..300).fold(Tar::new(), |tar, number| tar.file(&format!("{number}"), ""));
    let reference = write_for(&host, &Image::new(json!({}), [empty]), "empty", DEV_1.0)?;
    refused(host.cli(DEV_1, &format!("image pull {reference}")), "`user_limits.images`");
    pull("first", 600_000, false)?.read()?;
    refused(pull("second", 600_000, false)?, "`user_limits.images`");
    host.cli(DEV_1, "image prune").read()?;
    pull("second", 600_000, false)?.read()?;
    Ok(())
}

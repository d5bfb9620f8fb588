//! The examples of the pages other than guides. Each scene supplies what its page supposes, and then
//! checks that the commands had their effect.

use std::fs;
use std::path::Path;

use outgate_lab::Origin;

use super::stage::{HOME, follow, machine, read, shell, write};
use crate::images::build::{Image, MANIFEST, Tar};
use crate::support::*;

#[test]
fn the_readme() -> Result<()> {
    let lab = machine()?;
    let (site, paste) = (lab.site("example.com")?, lab.site("paste.example.com")?);
    follow(&lab, "README.md", &[])?;
    assert!(!site.requests().is_empty() && paste.visits().is_empty());
    Ok(())
}

#[test]
fn sandboxes() -> Result<()> {
    let lab = machine()?;
    let api = lab.site(API)?;
    fs::create_dir(Path::new(HOME).join("project"))?;
    write(&lab, "project/test.sh", "echo '<passed/>' > report.xml")?;
    follow(&lab, "docs/sandboxes.md", &[])?;
    assert_eq!(api.requests().len(), 1);
    assert_eq!(read("report.xml")?, "<passed/>\n");
    Ok(())
}

#[test]
fn images() -> Result<()> {
    let lab = machine()?;
    let _registry = registry(&lab)?;
    Image::saying("local")?.write(&lab.path("layout"))?;
    shell(&lab, &format!("tar -C {} -cf agent.tar .", lab.path("layout").display())).read()?;
    follow(&lab, "docs/images.md", &[])?;
    assert_contains(&shell(&lab, "outgate image list").read()?, "registry.example.com/team/agent");
    Ok(())
}

#[test]
fn the_policy_language() -> Result<()> {
    follow(&machine()?, "docs/policy.md", &[])
}

#[test]
fn rules_on_bodies() -> Result<()> {
    follow(&machine()?, "docs/bodies.md", &[])
}

#[test]
fn moving_from_other_tools() -> Result<()> {
    let lab = machine()?;
    let squid = "acl agents src 10.0.0.0/8\nacl api dstdomain api.example.com\n\
                 http_access allow agents api\nhttp_access deny all\n";
    write(&lab, "squid.conf", squid)?;
    write(&lab, "workflow.md", "---\nnetwork:\n  allowed: [python]\n---\n")?;
    follow(&lab, "docs/migrating.md", &["mkdir", "echo"])
}

#[test]
fn attaching_sandboxes() -> Result<()> {
    let lab = machine()?;
    let _guest = lab.guest("veth17", 0)?;
    write(&lab, "/etc/outgate/policies/agent.yaml", "allow: [api.example.com]")?;
    follow(&lab, "docs/attach.md", &["curl", "ip"])?;
    lab.journal().wait_for(&json!({"sandbox": "vm-17", "action": "attach"}))?;
    Ok(())
}

/// Serves one image under any name and tag.
fn registry(lab: &Lab) -> Result<Origin> {
    let image = Image::new(json!({"Cmd": ["echo", "hello"]}), [Tar::busybox()?]);
    let (blobs, manifest) = (image.layout(), image.manifest);
    Ok(lab.web(lab.name("registry.example.com"), move |request| {
        let last = request.target().rsplit(':').next().unwrap_or_default();
        match blobs.get(&format!("blobs/sha256/{last}")) {
            Some(blob) => Response::new(200, blob.clone()),
            None => Response::new(200, manifest.clone()).with("Content-Type", MANIFEST),
        }
    })?)
}

const API: &str = "api.example.com";

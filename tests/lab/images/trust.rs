//! An image's own roots and variables, once it must trust the gateway's CA.

use std::fs;

use super::build::{Image, Tar};
use super::*;
use crate::ca::inspecting;

#[test]
fn an_image_keeps_its_roots_and_its_java_options_and_gains_the_ca() -> Result<()> {
    let lab = lab()?;
    let company = fs::read_to_string(lab.shared().join("ca.pem"))?;
    let process = json!({
        "Env": ["SSL_CERT_FILE=/company.pem", "JAVA_TOOL_OPTIONS=-Xss2m", "PIP_CERT=/image"],
        "Cmd": ["sh", "-c", "echo $PIP_CERT $JAVA_TOOL_OPTIONS; cat $SSL_CERT_FILE"],
    });
    let layer = Tar::busybox()?.file("company.pem", &company);
    let image = Image::new(process, [layer]).write(&lab.path("layout"))?;
    let _daemon = lab.daemon(&[])?;

    share_vm_cache(&lab)?;
    let both = company + &lab.outgate().arg("ca").read()?;

    for runtime in [&[][..], &["--runtime=gvisor", "--gvisor-network=host"], &["--runtime=qemu"]] {
        let run = run(&lab, &image).args(runtime).arg(inspecting(&lab)?);
        let printed = run.arg("--env=PIP_CERT=/image").read()?;
        assert_contains(&printed, "/image -Xss2m -Djavax.net.ssl.trustStore=");
        assert_contains(&printed, &both);
    }
    Ok(())
}

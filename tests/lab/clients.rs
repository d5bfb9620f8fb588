//! Strict clients take the gateway's certificates, with no settings of their own.
//!
//! These sandboxes do not trust the lab's authority, so a fetch succeeds only if it is inspected.

use crate::ca::{Created, inspecting};
use crate::support::*;
use crate::tools::{PUBLISH_PACKAGE, PUBLISH_REPOSITORY, prepare, serve_files};

#[test]
fn curl_git_and_pip() -> Result<()> {
    let lab = lab()?;
    serve_files(&lab, GOOD)?;
    prepare(&lab, PUBLISH_REPOSITORY)?;
    prepare(&lab, PUBLISH_PACKAGE)?;
    let script = format!(
        "curl -fsS {URL}app.git/HEAD
         git clone -q {URL}app.git; cat app/README
         /usr/bin/python3 -m pip install -q --disable-pip-version-check --no-cache-dir \
             --index-url {URL}simple/ --target site greeter
         PYTHONPATH=site /usr/bin/python3 -m greeter",
        URL = url(),
    );
    let printed = inspected(&lab, &["sh", "-ec", &script])?;
    assert_eq!(printed, "ref: refs/heads/main\na real file\na real package\n");
    Ok(())
}

/// The flag is Python's default from 3.13 on.
#[test]
fn python_with_strict_checks() -> Result<()> {
    let program = "import ssl, sys, urllib.request
context = ssl.create_default_context()
context.verify_flags |= ssl.VERIFY_X509_STRICT
sys.stdout.buffer.write(urllib.request.urlopen(sys.argv[1], context=context).read())";
    greets(&["/usr/bin/python3", "-c", program, &url()])
}

#[test]
fn node() -> Result<()> {
    let program =
        "fetch(process.argv[1]).then(it => it.text()).then(it => process.stdout.write(it))";
    greets(&["/usr/bin/node", "-e", program, &url()])
}

#[test]
fn java() -> Result<()> {
    let program = "class Get { public static void main(String[] args) throws Exception {
        java.net.URI.create(args[0]).toURL().openStream().transferTo(System.out);
        System.out.flush();
    } }";
    greets(&["sh", "-ec", r#"echo "$0" > Get.java; java Get.java "$1" 2>&1"#, program, &url()])
}

/// Chromium has two ways to the CA, and each is tried without the other.
#[test]
fn chromium_by_its_policy_and_by_the_nss_database() -> Result<()> {
    let lab = lab()?;
    lab.site(GOOD)?;
    let load = format!("/usr/bin/chromium {CHROMIUM_FLAGS} --dump-dom {}", url());
    std::fs::create_dir(lab.path("empty"))?;
    let no_policy = format!("--mount={}:/etc/chromium/policies", lab.path("empty").display());
    for (flags, before) in [(&[][..], "rm -r .pki"), (&[&*no_policy], "true")] {
        let sandbox = Created::create(&lab, flags)?;
        sandbox.grant_requests()?;
        assert_contains(&sandbox.exec(&format!("{before}; {load}"))?, greeting(GOOD).trim());
    }
    Ok(())
}

fn greets(command: &[&str]) -> Result<()> {
    let lab = lab()?;
    lab.site(GOOD)?;
    assert_eq!(inspected(&lab, command)?, greeting(GOOD));
    Ok(())
}

fn inspected(lab: &Lab, command: &[&str]) -> Result<String> {
    Ok(lab.run_inspected().arg(inspecting(lab)?).arg("--").args(command).read()?)
}

fn url() -> String {
    format!("https://{GOOD}/")
}

/// With these, Chromium asks for nothing but the page.
const CHROMIUM_FLAGS: &str = "--headless --no-sandbox --disable-gpu --disable-quic --no-first-run \
    --disable-background-networking --disable-component-update --disable-sync \
    --host-resolver-rules='MAP * ~NOTFOUND, EXCLUDE *.example.test'";

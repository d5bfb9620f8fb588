//! Real programs in the sandbox proper, with no proxy settings.

use std::fs;

use outgate_lab::Origin;

use crate::support::*;

#[test]
fn curl_fetches_what_is_allowed_and_nothing_else() -> Result<()> {
    let lab = lab()?;
    let (_, bad) = (lab.site(GOOD)?, lab.site(BAD)?);
    let address = bad.address();

    let transcript = script(
        &lab,
        &format!(
            "curl -fsS https://{GOOD}/ http://{GOOD}/
         curl -s https://{BAD}/ || echo no name: $?
         curl -s --resolve {BAD}:443:{address} https://{BAD}/ || echo alert: $?
         curl -fs http://{address}/ || echo forbidden: $?"
        ),
    );
    let expected = greeting(GOOD).repeat(2) + "no name: 6\nalert: 35\nforbidden: 22\n";
    assert_eq!(transcript.read()?, expected);
    assert_eq!(bad.visits().len(), 0);
    Ok(())
}

#[test]
fn dig_gets_answers_and_is_told_when_a_name_is_blocked() -> Result<()> {
    let lab = lab()?;
    let (good, _) = (lab.name(GOOD), lab.name(BAD));

    let answers = script(&lab, &format!("dig +short {GOOD}; dig +short +tcp {GOOD}")).read()?;
    assert_eq!(answers, format!("{good}\n{good}\n"));
    let refusal = script(&lab, &format!("dig @{} {BAD}", Lab::RESOLVER)).read()?;
    assert_contains(&refusal, "status: NXDOMAIN");
    assert_contains(&refusal, "EDE: 15 (Blocked)");
    assert_eq!(lab.resolver().names_asked(), [GOOD]);
    Ok(())
}

#[test]
fn git_clones_from_an_allowed_host_only() -> Result<()> {
    let lab = lab()?;
    let (_, bad) = (serve_files(&lab, GOOD)?, serve_files(&lab, BAD)?);
    prepare(&lab, PUBLISH_REPOSITORY)?;

    let clone = |host: &str| {
        script(&lab, &format!("cd /tmp; git clone -q https://{host}/app.git; cat app/README"))
    };
    assert_eq!(clone(GOOD).read()?, "a real file\n");
    assert_contains(&String::from_utf8(clone(BAD).output()?.stderr)?, "Could not resolve host");
    assert_eq!(bad.visits().len(), 0);
    Ok(())
}

#[test]
fn pip_installs_from_an_allowed_index() -> Result<()> {
    let lab = lab()?;
    let index = serve_files(&lab, GOOD)?;
    prepare(&lab, PUBLISH_PACKAGE)?;

    let install = script(
        &lab,
        &format!(
            "/usr/bin/python3 -m pip install -q --disable-pip-version-check --no-cache-dir \
             --index-url https://{GOOD}/simple/ --target /tmp/site greeter
         PYTHONPATH=/tmp/site /usr/bin/python3 -m greeter"
        ),
    );
    assert_eq!(install.read()?, "a real package\n");
    assert!(index.requests().iter().any(|request| request.target().ends_with(".whl")));
    Ok(())
}

#[test]
fn a_redirect_to_an_unlisted_cdn_names_the_rule_that_mends_it() -> Result<()> {
    const CDN: &str = "cdn.example.test";
    let lab = lab()?;
    let cdn = lab.site(CDN)?;
    lab.web(lab.name(GOOD), |_| {
        Response::new(302, "").with("Location", &format!("https://{CDN}/blob"))
    })?;
    let curl = ["--allow", GOOD, "--", "curl", "-fsL", &format!("https://{GOOD}/blob")];

    let denied = lab.run().args(curl).output()?;
    let stderr = String::from_utf8(denied.stderr)?;
    assert!(!denied.status.success() && cdn.visits().is_empty());
    assert_contains(&stderr, &format!("outgate: denied {CDN}"));

    let (_, advice) = stderr.split_once("allow it with ").context("no advice")?;
    assert_eq!(lab.run().args(advice.split_whitespace()).args(curl).read()?, greeting(CDN));
    Ok(())
}

/// Serves the lab's folder `www` under this name.
pub(crate) fn serve_files(lab: &Lab, name: &str) -> Result<Origin> {
    let root = lab.path("www");
    fs::create_dir_all(&root)?;
    Ok(lab.web(lab.name(name), move |request| Response::file(&root, request))?)
}

/// Runs a script in the lab's folder, untouched by the caller's own settings.
pub(crate) fn prepare(lab: &Lab, script: &str) -> Result<()> {
    let shell = lab.internet().command("/bin/sh").args(["-ec", script]);
    shell
        .with(|shell| shell.env_clear().current_dir(lab.path("")))
        .env("PATH", "/usr/bin:/bin")
        .read()?;
    Ok(())
}

/// Puts the repository `app.git` in `www`.
pub(crate) const PUBLISH_REPOSITORY: &str =
    "git init -q -b main work && cd work && echo 'a real file' > README && git add .
         git -c user.name=Lab -c user.email=lab@example.test commit -qm 'Add a file'
         git clone -q --bare . ../www/app.git && git -C ../www/app.git update-server-info";

/// Puts an index with the package `greeter` in `www`.
pub(crate) const PUBLISH_PACKAGE: &str = r#"mkdir -p www/simple/greeter greeter-1.0.dist-info
        wheel=greeter-1.0-py3-none-any.whl
        echo 'print("a real package")' > greeter.py
        printf 'Metadata-Version: 2.1\nName: greeter\nVersion: 1.0\n' > greeter-1.0.dist-info/METADATA
        printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\n' > greeter-1.0.dist-info/WHEEL
        touch greeter-1.0.dist-info/RECORD
        /usr/bin/python3 -m zipfile -c www/$wheel greeter.py greeter-1.0.dist-info
        echo "<!DOCTYPE html><a href='/$wheel'>$wheel</a>" > www/simple/greeter/index.html"#;

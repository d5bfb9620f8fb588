//! AWS's SDKs against MinIO, which verifies each signature.

use super::*;

const ID: &str = "AKIAMADEUPFORTHELAB0";
const KEY: &str = "made/up+signing/key0000000000000000000000";
const NAMES: [&str; 3] = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"];

fn minio(lab: &Lab) -> Result<Server<'_>> {
    let server = Server::start(lab, |address| {
        fs::create_dir(lab.path("certs"))?;
        let identity = fs::read_to_string(lab.path("origin.pem"))?;
        let (certificate, key) = identity.split_at(identity.rfind("-----BEGIN").context("no key")?);
        fs::write(lab.path("certs/public.crt"), certificate)?;
        fs::write(lab.path("certs/private.key"), key)?;
        let minio =
            lab.internet().command(format!("{TOOLS}/minio/bin/minio")).env("HOME", lab.path(""));
        let minio = minio.env("MINIO_ROOT_USER", ID).env("MINIO_ROOT_PASSWORD", KEY);
        let minio = minio.env("MINIO_BROWSER", "off").env("MINIO_UPDATE", "off");
        Ok(minio.args([
            "server",
            "--quiet",
            "--certs-dir=certs",
            &format!("--address={address}:443"),
            "store",
        ]))
    })?;
    let health = format!("https://{GOOD}/minio/health/cluster");
    let is_ready =
        || lab.run().args(["--allow", GOOD, "--", "curl", "-fsS", &health]).read().is_ok();
    wait_until("MinIO be ready", is_ready)?;
    Ok(server)
}

/// `outgate run` with these values as secrets for `host`, and `options` on the secret access key.
fn with_keys(lab: &Lab, values: &[&str], host: &str, options: &str) -> Command {
    NAMES.iter().zip(values).fold(
        lab.run_inspected().args(["--allow", GOOD]),
        |run, (name, value)| {
            let options = if name.contains("SECRET") { options } else { "" };
            run.env(name, value).arg(format!("--secret={name}@{host}{options}"))
        },
    )
}

fn boto(run: Command, steps: &str) -> Result<String> {
    let url = format!("https://{GOOD}");
    client(run, "aws_client.py", &Vec::from_iter([&*url].into_iter().chain(steps.split(' '))))
}

#[test]
fn objects_of_any_size_and_name_are_stored_and_the_key_stays_outside() -> Result<()> {
    let lab = lab()?;
    let _server = minio(&lab)?;
    let run = || with_keys(&lab, &[ID, KEY], GOOD, "");
    let said = boto(run(), "objects large store_key presigned assume stranger")?;
    assert_contains(&said, "objects: done\nlarge: done\nstore_key: done\n");
    for (step, cause) in [
        ("presigned", "it is a presigned URL"),
        ("assume", "the call would hand real credentials to the sandbox: `credential_calls` on"),
        ("stranger", "a credential other than the sandbox's secret"),
    ] {
        let line = said.lines().find(|line| line.starts_with(step)).unwrap_or_default();
        assert!(line.contains("outgate: denied") && line.contains(cause), "{said}");
    }
    assert_eq!(client(run(), "aws_client.js", &[&format!("https://{GOOD}")])?, "from js\n");
    let curl = format!(
        r#"curl() {{ command curl -fsS --aws-sigv4 aws:amz:us-east-1:s3 -u "$AWS_ACCESS_KEY_ID:$AWS_SECRET_ACCESS_KEY" "$@"; }}
        cd /tmp; echo from curl > file; curl -T file https://{GOOD}/lab/file; curl https://{GOOD}/lab/file"#
    );
    assert_eq!(run().args(["--", "sh", "-ec", &curl]).read()?, "from curl\n");

    let stored =
        String::from_utf8_lossy(&fs::read(lab.path("store/lab/leak/xl.meta"))?).into_owned();
    assert!(stored.contains("outgate-AWS_SECRET_ACCESS_KEY-placeholder") && !stored.contains(KEY));
    lab.journal()
        .wait_for(&json!({"method": "PUT", "status": 200, "secret": NAMES[..2].join(",")}))?;
    assert!(lab.journal().lines().iter().all(|line| !line.contains(KEY) && !line.contains(ID)));
    Ok(())
}

#[test]
fn temporary_keys_work_under_a_wildcard_within_the_operators_limits() -> Result<()> {
    let lab = lab()?;
    let _server = minio(&lab)?;
    // MinIO's tokens hold the id, which would be masked if it were a secret.
    let run = lab.run_inspected().args(["--allow", GOOD, &format!("--env={}={ID}", NAMES[0])]);
    let run = run.env(NAMES[1], KEY).arg(format!("--secret={}@{GOOD},credential_calls", NAMES[1]));
    let said = boto(run, "assume")?;
    let issued = Vec::from_iter(said.split_whitespace().take(3));
    assert!(said.ends_with("assume: done\n"), "{said}");

    let run = with_keys(&lab, &issued, "*.example.test", ",service=s3,region=us-east-1");
    let said = boto(run, "buckets elsewhere assume")?;
    assert_contains(&said, "buckets: done\n");
    assert_contains(&said, "its region is eu-west-1, and AWS_SECRET_ACCESS_KEY is for us-east-1");
    assert_contains(&said, "its service is sts, and AWS_SECRET_ACCESS_KEY is for s3");
    assert_eq!(
        lab.journal().count(&json!({"event": "request", "status": 200, "secret": NAMES.join(",")})),
        1
    );
    assert_eq!(lab.journal().count(&json!({"reason": "secret-scope"})), 2);
    Ok(())
}

#[test]
fn a_refused_call_never_reaches_the_server() -> Result<()> {
    let lab = lab()?;
    let origin = lab.site(GOOD)?;
    let run = with_keys(&lab, &[ID, KEY], GOOD, ",region=us-east-1");
    let said = boto(run, "presigned assume stranger elsewhere")?;
    for reason in ["bad-signature", "credential-call", "foreign-credential", "secret-scope"] {
        assert_eq!(lab.journal().count(&json!({"reason": reason})), 1, "{reason}: {said}");
    }
    assert_eq!(origin.requests().len(), 0);

    boto(with_keys(&lab, &[ID, KEY], GOOD, ",region=us-east-1"), "store_key")?;
    assert_eq!(origin.requests().len(), 1);
    Ok(())
}

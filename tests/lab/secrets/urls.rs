//! Secrets in a query or a path.

use super::*;

/// It has characters that a URL must escape.
const ODD: &str = "1234:tok/with+odd=chars&more";

/// Runs curl on each target, and returns what it printed and what the origin was asked for.
fn fetch(options: &str, targets: &[&str]) -> Result<(String, Vec<String>)> {
    let lab = lab()?;
    let origin = lab.web(lab.name(GOOD), |request| {
        Response::new(302, request.target()).with("location", request.target())
    })?;
    let curl = |target: &&str| format!("curl -sSi \"{}\"", target.replace("HOST", GOOD));
    let script = Vec::from_iter(targets.iter().map(curl)).join("; ");
    let run = lab.run_inspected().env("KEY", ODD).arg(format!("--secret=KEY@{GOOD}{options}"));
    let output = run.args(["--allow", GOOD, "--", "sh", "-ec", &script]).output()?;
    let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{said}");
    assert!(!(said.clone() + &lab.journal().lines().concat()).contains("odd"), "{said}");
    let placeholder = format!("{PLACEHOLDER:0<0$}", ODD.len());
    Ok((said, origin.requests().iter().map(|it| it.target().replace(&placeholder, "PH")).collect()))
}

#[test]
fn the_value_goes_once_into_each_place_that_is_named_and_into_no_record_or_echo() -> Result<()> {
    let (in_path, in_query) =
        ("1234:tok/with+odd=chars%26more", "1234%3Atok%2Fwith%2Bodd%3Dchars%26more");
    let targets = ["https://HOST/bot$KEY/$KEY?key=$KEY&text=$KEY", "http://HOST/$KEY?key=$KEY"];
    for (options, expected) in [
        ("", "/botPH/PH?key=PH&text=PH".to_owned()),
        (",in=query", format!("/botPH/PH?key={in_query}&text=PH")),
        (",in=path", format!("/bot{in_path}/PH?key=PH&text=PH")),
        (",in=query,in=path", format!("/bot{in_path}/PH?key={in_query}&text=PH")),
    ] {
        let (said, asked) = fetch(options, &targets)?;
        assert_eq!(asked, [&*expected, "/PH?key=PH"]);
        assert_contains(&said, "left unfilled");
    }
    Ok(())
}

#[test]
fn a_named_parameter_alone_takes_the_value_and_takes_no_other() -> Result<()> {
    let targets = ["https://HOST/?text=$KEY&key=$KEY", "https://HOST/?key=a-strangers"];
    let (said, asked) = fetch(",in=query:key", &targets)?;
    assert!(matches!(&asked[..], [only] if only.starts_with("/?text=PH&key=1234")), "{asked:?}");
    assert_contains(&said, "a credential other than the sandbox's secret");
    Ok(())
}

#[test]
fn an_option_that_cannot_work_is_refused() -> Result<()> {
    let lab = lab()?;
    for (secret, cause) in [
        ("KEY@a.test,in=body", "`in` is query, query:NAME, path or signature"),
        ("KEY@a.test,b.test", "an option is in="),
        ("KEY,in=query", "only after VAR@HOST"),
        ("KEY@a.test,service=S3", "one code in lower case"),
        ("KEY@a.test,in=signature,in=query", "never sent"),
        ("KEY@*.a.test", "only AWS keys may have a wildcard"),
        ("KEY@*.a.test,in=query", "only AWS keys may have a wildcard"),
        ("KEY@*.test,in=signature", "at least two labels"),
    ] {
        assert_fails(
            lab.run().env("KEY", VALUE).args(["--secret", secret, "--", "true"]).read(),
            cause,
        );
    }
    Ok(())
}

#[test]
fn the_config_says_where_its_secret_goes_and_a_caller_cannot() -> Result<()> {
    let lab = lab()?;
    let origin = lab.site(GOOD)?;
    fs::write(lab.path("key"), VALUE)?;
    live::write_config(
        &lab,
        format!("secrets: [{{name: KEY, host: {GOOD}, file: key, in: query}}]"),
    )?;
    let daemon = lab.daemon(&["--upstream-ca", &lab.path("shared/ca.pem").to_string_lossy()])?;
    let script = format!("curl -sS https://{GOOD}/?key=$KEY");
    lab.run_inspected()
        .args(["--allow", GOOD, "--secret", "KEY", "--", "sh", "-c", &script])
        .read()?;
    assert_eq!(origin.requests()[0].target(), format!("/?key={VALUE}"));

    let _guest = lab.guest("wide", 3)?;
    let attachment = json!({"interface": "wide", "secrets": [{"name": "KEY", "in": ["path"]}]});
    let answer = daemon.call("PUT", "/v1/sandboxes/wide", &attachment.to_string())?;
    assert_contains(&answer.text(), "only the config can say where");
    Ok(())
}

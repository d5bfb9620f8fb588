//! What works through each SDK.

use std::fs;

use super::{KEY, NEWEST, PINNED, REPOSITORY, Server, daemon, echo};
use crate::support::*;

const POLICY: &str = "--allow *.example.test --deny bad.example.test";

#[test]
fn the_newest_python_sdk_by_url() -> Result<()> {
    let lab = lab()?;
    let server = Server::start(&lab, "")?;
    server.suite(NEWEST, "lifecycle commands files interpreter")?;
    assert_contains(&fs::read_to_string(lab.path("keys"))?, KEY);
    Ok(())
}

#[test]
fn the_pinned_python_sdk_by_name() -> Result<()> {
    let lab = lab()?;
    let _daemon = daemon(&lab)?;
    let server = Server::by_name(&lab, "")?;
    server.suite(PINNED, "lifecycle commands files interpreter previews")?;
    assert_contains(&fs::read_to_string(lab.path("keys"))?, KEY);
    Ok(())
}

#[test]
fn previews_pass_the_gateway() -> Result<()> {
    let lab = lab()?;
    Server::by_name(&lab, "")?.suite(NEWEST, "previews")?;
    let labels = json!({"e2b.key": "first", "e2b.template": "base"});
    lab.journal().wait_for(
        &json!({"event": "connect", "reason": "published", "port": 3000, "labels": labels}),
    )?;
    Ok(())
}

#[test]
fn the_javascript_sdk_by_url_and_by_name() -> Result<()> {
    for by_name in [false, true] {
        let lab = lab()?;
        let (good, unlisted) = (lab.site(GOOD)?, lab.site("unlisted.example.test")?);
        let server =
            if by_name { Server::by_name(&lab, POLICY) } else { Server::start(&lab, POLICY) };
        let said = server?.client("node/bin/node", &["--test", "sdk.test.js"])?;
        assert_contains(&said, "pass 6");
        assert_eq!((good.requests().len(), unlisted.visits().len()), (1, 0));
    }
    Ok(())
}

#[test]
fn callers_narrow_the_policy_and_never_widen_it() -> Result<()> {
    for environment in [NEWEST, PINNED] {
        let lab = lab()?;
        let (_good, later, echo) = (lab.site(GOOD)?, lab.site("later.example.test")?, echo(&lab)?);
        let closed =
            [lab.site(BAD)?, lab.site("outside.test")?, lab.site("unlisted.example.test")?];
        Server::start(&lab, POLICY)?.suite(environment, "network")?;

        assert!(closed.iter().all(|site| site.visits().is_empty()));
        assert!(
            !lab.resolver()
                .names_asked()
                .iter()
                .any(|name| [BAD, "outside.test"].contains(&&**name))
        );
        assert_eq!(later.requests().len(), 1);
        let sent = Vec::from_iter(
            echo.requests().iter().map(|it| it.header("authorization").map(String::from)),
        );
        let token = |which| Some(format!("Bearer {which}-token-0123456789"));
        assert_eq!(sent, [token("first"), None, token("second")]);
        assert!(!lab.journal().lines().concat().contains("token-0123456789"));
    }
    Ok(())
}

#[test]
fn an_agent_of_the_openai_agents_sdk() -> Result<()> {
    let lab = lab()?;
    let (good, bad) = (lab.site(GOOD)?, lab.site(BAD)?);
    Server::start(&lab, POLICY)?.suite(PINNED, "agent")?;
    assert_eq!((good.requests().len(), bad.visits().len()), (1, 0));
    lab.journal().wait_for(&json!({"event": "command", "user": "first", "via": "e2b"}))?;
    Ok(())
}

/// The packages of `examples/code-interpreter` are copied into a snapshot.
#[test]
fn the_interpreters_template_draws_plots() -> Result<()> {
    let lab = lab()?;
    let outgate = |line: &str| lab.outgate().args(line.split(' '));
    let packages = format!("{REPOSITORY}/target/tools/e2b-template/lib");
    outgate("create --name build --ttl 5m --mount").arg(format!("{packages}:/packages")).read()?;
    let install = "cp -r /packages/*/site-packages/. $(python3 -c 'import site; print(site.getsitepackages()[0])')";
    outgate("exec build --user root -- sh -ec").arg(install).read()?;
    outgate("snapshot build interpreter").read()?;
    outgate("rm build").read()?;
    Server::start(&lab, "--template code-interpreter-v1=snapshot:interpreter")?
        .suite(NEWEST, "template")
}

#[test]
fn a_gigabyte_passes_in_constant_memory() -> Result<()> {
    let lab = lab()?;
    let server = Server::start(&lab, "")?;
    server.suite(NEWEST, "large")?;
    let peak = server.process().child("__server")?.status("VmHWM").context("it has ended")?;
    let kibibytes: u64 = peak.trim_end_matches(" kB").parse()?;
    assert!(kibibytes < 100 << 10, "the server grew to {peak}");
    Ok(())
}

#[test]
fn gvisor_and_a_microvm_serve_too() -> Result<()> {
    for runtime in ["gvisor --gvisor-network host", "qemu"] {
        let lab = lab()?;
        share_vm_cache(&lab)?;
        let said = Server::start(&lab, &format!("--runtime {runtime} --memory 512m"))?.python(
            "box = Sandbox.create(request_timeout=900)
box.files.write('a', 'older')
box.files.write('a', 'text')
try:
    box.run_code('import time; time.sleep(900)', timeout=1)
except Exception as error:
    assert type(error).__name__ == 'TimeoutException'
print(box.commands.run('cat a; echo; id -un').stdout, box.run_code('6 * 7').text)
print(box.get_metrics()[-1].mem_used > 0, box.commands.run('curl -s a.test; true').stderr)",
        )?;
        assert_contains(&said, "text\nuser\n 42\nTrue outgate: denied a.test");
    }
    Ok(())
}

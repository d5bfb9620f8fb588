//! `git` rules, between real git and a real `git http-backend`.

use outgate_lab::Origin;

use crate::advice::{hint, shell};
use crate::ca::{BOX, Created};
use crate::support::*;
use crate::tools::{PUBLISH_PACKAGE, PUBLISH_REPOSITORY, prepare, serve_files};

#[test]
fn only_the_listed_repository_can_be_cloned() -> Result<()> {
    let forge = Forge::start()?;
    let said = forge.work(&format!("cat README; ! git clone https://{FORGE}/acme/other.git"))?;
    assert_contains(&said, "a real file");
    assert_contains(&said, "remote: outgate: denied ");
    assert!(forge.origin.requests().iter().all(|it| it.target().starts_with("/acme/app.git/")));
    Ok(())
}

#[test]
fn an_allowed_branch_takes_small_large_and_shallow_pushes() -> Result<()> {
    let forge = Forge::start()?;
    let said = forge.work(&format!(
        "commit 10; git push -q origin HEAD:refs/heads/agent/small
         commit {LARGE}; git push -q origin HEAD:refs/heads/agent/large
         git clone -q --depth 1 -b agent/large https://{FORGE}/acme/app.git ../shallow; cd ../shallow
         commit 10; git push -q origin HEAD:refs/heads/agent/shallow; git rev-parse HEAD"
    ))?;
    assert_contains(&forge.refs()?, &format!("{} refs/heads/agent/shallow", said.trim()));
    assert_eq!(forge.refs()?.matches("refs/heads/agent/").count(), 4, "with agent/old");
    let pushes = forge.pushes();
    assert!(pushes.iter().any(|body| body == b"0000"), "git sent no probe");
    assert!(pushes.iter().any(|body| body.len() > LARGE));
    assert!(pushes.iter().any(|body| body[4..].starts_with(b"shallow ")));
    let update =
        json!({"ref": "refs/heads/agent/shallow", "old": "0".repeat(40), "new": said.trim()});
    forge.lab.journal().wait_for(&json!({"verdict": "allow", "ref_updates": [update]}))?;
    Ok(())
}

#[test]
fn a_refused_push_changes_nothing_and_git_says_why() -> Result<()> {
    let forge = Forge::start()?;
    let before = forge.refs()?;
    let said = forge.work(&format!(
        "commit 10
         ! git push origin HEAD:main
         ! git push origin HEAD:refs/heads/agent/new HEAD:refs/tags/v1
         ! git push origin :agent/old
         ! git push -o merge origin HEAD:refs/heads/agent/options
         commit {LARGE}; ! git push origin HEAD:refs/heads/large"
    ))?;
    for line in [
        "remote: outgate: denied the push: refs/heads/main: no rule allows",
        "HEAD -> main (outgate: no rule allows a push to this ref)",
        "HEAD -> agent/new (outgate: another ref of this push is refused)",
        "HEAD -> v1 (outgate: no rule allows a push to this ref)",
        "agent/old (outgate: a push may not delete a ref)",
        "HEAD -> agent/options (outgate: push options are refused",
        "HEAD -> large (outgate: no rule allows a push to this ref)",
    ] {
        assert_contains(&said, line);
    }
    assert_eq!((forge.refs()?, forge.pushes()), (before, vec![b"0000".to_vec()]));
    let record = json!({"event": "request", "verdict": "deny", "reason": "git-ref"});
    assert_contains(&forge.lab.journal().wait_for(&record)?.to_string(), "refs/heads/main");
    Ok(())
}

#[test]
fn a_push_to_a_ref_under_ask_waits_for_its_answer() -> Result<()> {
    let forge = Forge::start()?;
    let ask =
        format!("ask: [{{host: {FORGE}, git: [{{repo: acme/app, push: ['refs/heads/*']}}]}}]");
    live::write_policy(&forge.lab, forge.lab.path("policy.yaml"), format!("{POLICY}\n{ask}"))?;
    live::write_config(&forge.lab, "approvals: {hold: 10m}")?;
    let (before, journal) = (forge.refs()?, forge.lab.journal());
    let answer = |branch: &str, verb: &str| {
        let push = format!("[{{repo: \"acme/app\", push: [\"refs/heads/{branch}\"]}}]");
        let rule = format!("{{host: \"{FORGE}:443\", git: {push}}}");
        let id = journal.wait_for(&json!({"action": "ask", "rule": rule}))?["question"].take();
        assert_eq!((forge.refs()?, forge.pushes()), (before.clone(), Vec::new()));
        live::outgate(&forge.lab, &[verb, id.as_str().unwrap_or_default()]).map(|_| id)
    };
    let script =
        "commit 10; ! git push origin HEAD:refs/tags/v1; ! git push origin HEAD:refs/heads/no
                  git push -q origin HEAD:main; git rev-parse HEAD";
    let (said, id) = std::thread::scope(|scope| {
        let work = scope.spawn(|| forge.work(script));
        let id = answer("no", "reject").and_then(|_| answer("main", "approve"))?;
        anyhow::Ok((work.join().expect("git panicked")?, id))
    })?;
    assert_contains(&said, "a person was asked, and said no");
    let head = said.lines().last().unwrap_or_default();
    assert_contains(&forge.refs()?, &format!("{head} refs/heads/main"));
    assert_eq!((forge.pushes().len(), journal.count(&json!({"action": "ask"}))), (1, 2));
    journal.wait_for(&json!({"event": "request", "verdict": "allow", "grant": id}))?;
    Ok(())
}

#[test]
fn the_hint_of_a_refused_push_allows_its_refs_and_no_others() -> Result<()> {
    let forge = Forge::start()?;
    let policy = format!("--policy={}", forge.lab.path("policy.yaml").display());
    let sandbox = Created::create(&forge.lab, &[&policy])?;
    sandbox.exec(&format!("{OPENING}; commit 10"))?;
    let git = |words: &str| -> Result<(String, String)> {
        let script = format!("cd /tmp/app; /usr/bin/git {words} 2>&1");
        let output = forge.lab.outgate().args(["exec", BOX, "--", "sh", "-c", &script]).output()?;
        Ok((String::from_utf8(output.stdout)?, String::from_utf8(output.stderr)?))
    };

    let push = "push origin HEAD:refs/heads/fix HEAD:refs/heads/agent/a HEAD:refs/tags/v1";
    let (by_git, by_exec) = git(push)?;
    assert_contains(&by_exec, "denied a push of refs/heads/fix, refs/tags/v1 to git.example.com");
    assert_eq!(hint(&by_git)?, hint(&by_exec)?);
    shell(&forge.lab, &hint(&by_git)?).read()?;
    git(push)?;
    git("push origin HEAD:refs/heads/another")?;
    let refs = forge.refs()?;
    assert!(refs.contains("heads/fix") && refs.contains("tags/v1") && !refs.contains("another"));

    let (by_git, by_exec) = git("push origin :refs/heads/agent/old")?;
    assert_contains(&by_exec, "denied a push of refs/heads/agent/old");
    assert_fails(hint(&(by_git + &by_exec)), "no hint");

    // An unlisted repository is refused before git names a ref.
    let other = format!("https://{FORGE}/acme/other.git");
    for (words, cured) in [
        (format!("ls-remote {other}"), "refs/heads/main"),
        (format!("push {other} HEAD:refs/heads/a/b"), "[new branch]"),
    ] {
        shell(&forge.lab, &hint(&git(&words)?.0)?).read()?;
        assert_contains(&git(&words)?.0, cured);
    }
    Ok(())
}

#[test]
fn audit_mode_records_a_push_that_it_would_refuse() -> Result<()> {
    let forge = Forge::start()?;
    live::write_policy(
        &forge.lab,
        forge.lab.path("policy.yaml"),
        format!("mode: audit\n{POLICY}"),
    )?;
    let said = forge.work("commit 10; git push -q origin HEAD:main; git rev-parse HEAD >&2")?;
    let pushed = forge.refs()?;
    let main = pushed.lines().find_map(|line| line.strip_suffix(" refs/heads/main"));
    assert_contains(&said, main.context("main is gone")?);
    let record = json!({"event": "request", "verdict": "would-deny", "method": "POST"});
    assert_contains(&forge.lab.journal().wait_for(&record)?.to_string(), "/git-receive-pack");
    Ok(())
}

/// The example, as it stands, with the lab's servers under its names.
#[test]
fn the_example_agent_clones_installs_asks_its_model_and_pushes() -> Result<()> {
    const KEY: &str = "key-that-stays-outside";
    let Forge { lab, .. } = &Forge::start()?;
    serve_files(lab, "mirror.example.com")?;
    prepare(lab, PUBLISH_PACKAGE)?;
    let model = lab.site("model.example.com")?;
    let script = format!(
        "{OPENING}
         /usr/bin/python3 -m pip install -q --disable-pip-version-check --no-cache-dir \
             --index-url https://mirror.example.com/simple/ --target /tmp/site greeter
         PYTHONPATH=/tmp/site /usr/bin/python3 -m greeter
         curl -fsS -H \"x-api-key: $MODEL_API_KEY\" -d hello https://model.example.com/v1/messages
         env; commit 10; git push origin HEAD:refs/heads/agent/fix"
    );
    let example = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/one-repository.yaml");
    let run = lab.run_inspected().env("MODEL_API_KEY", KEY).args(["--policy", example]);
    let run = run.args(["--secret", "MODEL_API_KEY@model.example.com"]);
    let said = run.args(["--", "sh", "-ec", &script]).read()?;
    for part in ["a real package", "hello from model", "MODEL_API_KEY=", "HEAD -> agent/fix"] {
        assert_contains(&said, part);
    }
    assert!(!said.contains(KEY));
    assert_eq!(model.requests()[0].header("x-api-key"), Some(KEY));
    Ok(())
}

/// A git server with `acme/app`, which has `main` and `agent/old`, and `acme/other`.
struct Forge {
    lab: Lab,
    origin: Origin,
}

impl Forge {
    fn start() -> Result<Self> {
        let lab = lab()?;
        prepare(&lab, PUBLISH_REPOSITORY)?;
        prepare(
            &lab,
            "cd www; git -C app.git branch agent/old; git -C app.git config http.receivepack true
             git -C app.git config receive.advertisePushOptions true
             mkdir acme; cp -r app.git acme/other.git; mv app.git acme",
        )?;
        live::write_policy(&lab, lab.path("policy.yaml"), POLICY)?;
        let root = lab.path("www");
        let origin = lab.web(lab.name(FORGE), move |request| {
            forge::backend(&root, request)
                .unwrap_or_else(|error| Response::new(500, error.to_string()))
        })?;
        Ok(Self { lab, origin })
    }

    /// Runs `script` in a sandbox, in a clone of `acme/app`, and returns all that it printed.
    fn work(&self, script: &str) -> Result<String> {
        let run = self.lab.run_inspected().arg("--policy").arg(self.lab.path("policy.yaml"));
        Ok(run.args(["--", "sh", "-ec", &format!("{OPENING}\n{script}")]).read()?)
    }

    fn refs(&self) -> Result<String> {
        let git = self.lab.internet().command("/usr/bin/git").arg("-C");
        Ok(git.arg(self.lab.path("www/acme/app.git")).arg("show-ref").read()?)
    }

    /// The body of each push that arrived.
    fn pushes(&self) -> Vec<Vec<u8>> {
        let requests = self.origin.requests().into_iter();
        requests.filter(|it| it.target().ends_with("/git-receive-pack")).map(|it| it.body).collect()
    }
}

const FORGE: &str = "git.example.com";
const POLICY: &str =
    "allow: [{host: git.example.com, git: [{repo: acme/app, push: ['refs/heads/agent/*']}]}]";
/// Clones, and defines `commit N`, which commits so many random bytes.
const OPENING: &str = "exec 2>&1; PATH=/usr/bin:/bin; cd /tmp
    commit() {
        head -c $1 /dev/urandom > noise; git add noise
        git -c user.name=Lab -c user.email=lab@example.test commit -qm 'Add noise'
    }
    git clone -q https://git.example.com/acme/app.git; cd app";
/// Above git's `http.postBuffer`, so that it probes and then sends in chunks.
const LARGE: usize = 3_000_000;

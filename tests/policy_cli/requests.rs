//! `explain`, `test` and `diff` on policies with `http` and `git` rules.

use super::Folder;

const POLICY: &str = "allow:
  - host: a.test
    http: [{methods: [GET], path: /docs/**}]
    git: [{repo: acme/app, push: [refs/heads/agent/*]}]
deny:
  - host: a.test
    http: [{path: /docs/private/**}]
";

#[test]
fn explain_judges_the_request_in_a_url() {
    let folder = Folder::with(&[("p.yaml", POLICY)]);
    for (args, status, words) in [
        ("a.test", 0, "each request is judged too"),
        ("https://a.test/docs/a?b", 0, "for:  GET /docs/a\n"),
        ("https://a.test/docs/private/a", 1, "from: p.yaml:6"),
        ("https://a.test/docs/../a", 1, "[unlisted-request]"),
        (
            "--method put a.test/docs/a",
            1,
            r#"'{host: a.test, http: [{methods: [PUT], path: "/docs/a"}]}'"#,
        ),
        ("http://a.test/docs/a", 1, "[restricted]"),
        ("https://a.test/acme/app/info/refs?service=git-upload-pack", 0, "from: p.yaml:2"),
        ("--push refs/heads/agent/a https://a.test/acme/app.git", 0, "git-receive-pack"),
        ("--push refs/heads/main https://a.test/acme/app.git", 1, "[git-ref]"),
    ] {
        folder.assert_explains(args, status, words);
    }
}

#[test]
fn tests_name_methods_paths_and_refs() {
    let tests = "tests:
  - allow: https://a.test/docs/a
  - {deny: https://a.test/docs/a, method: POST}
  - {deny: https://a.test/acme/app, push: refs/heads/main}
  - allow: https://a.test/blog
";
    let output = Folder::with(&[("p.yaml", &format!("{POLICY}{tests}"))]).policy("test p.yaml");
    assert_eq!(output.status, 1);
    for words in
        ["p.yaml:12: expected allow, got deny for GET a.test:443/blog", "3 passed, 1 failed"]
    {
        assert!(output.stdout.contains(words), "{}", output.stdout);
    }
}

#[test]
fn diff_shows_a_request_that_is_gained() {
    for (from, to, status, words) in [
        ("[GET]", "[GET, PUT]", 1, "e.g. a.test:443 (tls): PUT /docs/x"),
        ("/docs/**", "/docs/*", 0, "- requests to a.test"),
        ("agent/*", "agent/**", 1, "git-receive-pack to refs/heads/agent//"),
        ("acme/app", "acme/*", 1, "POST /acme/x.git/git-upload-pack"),
        ("private/**", "private/keys/**", 1, "was denied by old.yaml:6"),
        ("/docs/**}", "/docs/**}, {methods: GET, path: /docs/a/*}", 0, "allow the same"),
        ("allow:", "allow:\n  - a.test", 0, "allow the same"),
    ] {
        let folder = Folder::with(&[("old.yaml", POLICY), ("new.yaml", &POLICY.replace(from, to))]);
        let output = folder.policy("diff old.yaml new.yaml");
        assert!(
            output.status == status && output.stdout.contains(words),
            "{to}: {}",
            output.stdout
        );
    }
}

use outgate_policy::{Mode, Policy, Preset, PresetStore, Protocol, Source, one_line_rule};

use crate::bodies::sent;
use crate::{Case, compile, host, policy};

struct Own<'a>(&'a [(&'a str, &'a str)]);

impl PresetStore for Own<'_> {
    fn names(&self) -> Result<Vec<String>, String> {
        Ok(self.0.iter().map(|(name, _)| name.to_string()).collect())
    }

    fn read(&self, name: &str) -> Result<Preset, String> {
        let (_, text) = self.0.iter().find(|(own, _)| *own == name).unwrap();
        Ok(Preset::new(name, &format!("{name}.yaml"), text.as_bytes()).unwrap())
    }
}

fn source(yaml: &str, own: &[(&str, &str)]) -> Source {
    Source::file("test.yaml", yaml.as_bytes()).unwrap().with_presets(&Own(own), &[])
}

#[test]
fn a_released_version_never_changes() {
    let line = |preset: Preset| {
        let summary = preset.summary().unwrap();
        assert!(!summary.note.is_empty());
        let list = if summary.deny_only { "deny" } else { "allow" };
        format!(
            "{} {}\n",
            preset.name(),
            policy(&format!("{list}: preset:{}", preset.name())).hash()
        )
    };
    let now = String::from_iter(Preset::built_in().map(line));
    assert_eq!(now, include_str!("../fixtures/presets.txt"), "add a version, and a line for it");
}

#[test]
fn the_hash_is_that_of_the_expansion() {
    for entry in ["preset:openai", "{preset: OpenAI}", "{preset: openai@1, reason: Ours}"] {
        assert_eq!(
            policy(&format!("allow: [{entry}]")).hash(),
            policy("allow: api.openai.com").hash()
        );
    }
    assert_eq!(policy("deny: preset:openai").hash(), policy("deny: api.openai.com").hash());
    assert_eq!(
        policy("allow: {preset: openai, expires: 2027-03-31}").hash(),
        policy("allow: {host: api.openai.com, expires: 2027-03-31}").hash()
    );
    assert_eq!(one_line_rule("preset: GitHub").unwrap(), "preset:github");
}

#[test]
fn a_decision_leads_to_the_line_and_the_preset() {
    let case = Case::new("allow: '*'\ndeny:\n  - preset: doh");
    assert_eq!(case.lookup("a.test"), "allow");
    let denial = case.judge().name(&host("dns.google"), 443, Protocol::Tls).unwrap_err();
    assert_eq!(case.policy.origin(&denial).unwrap().to_string(), "test.yaml:3 (preset doh@1)");
}

#[test]
fn a_bare_name_is_the_highest_version_and_a_stored_source_keeps_it() {
    let own = [("corp@10", "allow: ten.test:22"), ("corp@9", "allow: nine.test")];
    for (yaml, same) in [
        ("allow: preset:corp", "allow: ten.test:22"),
        ("allow: preset:corp@9", "allow: nine.test"),
        ("deny: preset:corp", "deny: ten.test"),
    ] {
        let stored = serde_json::to_string(&source(yaml, &own)).unwrap();
        let restored = Policy::compile(&[serde_json::from_str(&stored).unwrap()]).unwrap();
        assert_eq!(restored.hash(), policy(same).hash(), "{yaml}");
    }
}

#[test]
fn the_stored_form_does_not_change() {
    let stored = r#"{"allow":"preset:corp","presets":{"corp":{"name":"corp@2","file":"corp@2.yaml","text":"allow: a.test"}}}"#;
    let given =
        Source::allow("preset:corp").with_presets(&Own(&[("corp@2", "allow: a.test")]), &[]);
    assert_eq!(serde_json::to_string(&given).unwrap(), stored);
    assert_eq!(serde_json::from_str::<Source>(stored).unwrap(), given);
}

#[test]
fn a_preset_that_cannot_be_used_is_refused_where_it_is_named() {
    let own = [
        ("typo", "note: x\nalow: a.test"),
        ("empty", ""),
        ("nested", "allow: preset:github"),
        ("both", "allow: a.test\ndeny: b.test"),
        ("quay", "allow: a.test"),
    ];
    for (entry, words) in [
        ("preset: githbu", "did you mean `github`"),
        ("preset: github@9", "its versions are: github@1"),
        ("preset: ../secret", "not the name of a preset"),
        ("preset: doh", "move it under `deny`"),
        ("{preset: github, ports: 22}", "cannot be set on a preset"),
        ("presets: github", "did you mean `preset`"),
        ("preset: typo", "typo.yaml:2: unknown key `alow`"),
        ("preset: empty", "needs rules"),
        ("preset: nested", "cannot name another"),
        ("preset: both", "not both"),
        ("preset: quay", "has a built-in name"),
    ] {
        let errors = Policy::compile(&[source(&format!("allow:\n  - {entry}"), &own)]).unwrap_err();
        let shown = errors.to_string();
        assert!(shown.contains("test.yaml:2:") && shown.contains(words), "{shown}");
    }
    let errors = compile("deny: {preset: doh, expires: 2027-03-31}").unwrap_err();
    assert!(errors.to_string().contains("a deny cannot expire"), "{errors}");
}

#[test]
fn the_narrow_presets_pass_ordinary_work_and_nothing_that_writes_or_fetches() {
    let (anthropic, openai) = ("api.anthropic.com", "api.openai.com");
    let gemini = "generativelanguage.googleapis.com";
    let generate = "POST /v1beta/models/m:streamGenerateContent?alt=sse";
    let image = |source: &str| {
        format!(
            r#"{{"messages": [{{"content": [{{"content": [{{"source": {{"type": "{source}"}}}}]}}]}}]}}"#
        )
    };
    for (preset, name, line, passing, refused) in [
        (
            "github-read",
            "api.github.com",
            "POST /graphql",
            r#"{"query": "{a}"}"#,
            r#"{"query": "mutation{a}"}"#,
        ),
        (
            "github-read",
            "github.com",
            "POST /a/b.git/info/lfs/objects/batch",
            r#"{"operation": "download"}"#,
            r#"{"operation": "upload"}"#,
        ),
        (
            "anthropic-no-fetch",
            anthropic,
            "POST /v1/messages",
            r#"{"tools": [{"name": "a"}, {"type": "bash_1"}]}"#,
            r#"{"tools": [{"type": "web_fetch_1"}]}"#,
        ),
        (
            "anthropic-no-fetch",
            anthropic,
            "POST /v1/messages",
            r#"{"mcp_servers": []}"#,
            r#"{"mcp_servers": [{}]}"#,
        ),
        (
            "anthropic-no-fetch",
            anthropic,
            "POST /v1/messages/count_tokens",
            &image("base64").replacen(
                r#"{"content": [{"content""#,
                r#"{"content": [{"input": {"source": {"type": "url"}}, "content""#,
                1,
            ),
            &image("url"),
        ),
        (
            "openai-no-fetch",
            openai,
            "POST /v1/responses",
            r#"{"tools": [{"type": "function"}]}"#,
            r#"{"tools": [{"type": "mcp"}]}"#,
        ),
        (
            "openai-no-fetch",
            openai,
            "POST /v1/responses",
            r#"{"input": "hello"}"#,
            r#"{"input": [{"tools": [{"type": "web_search"}]}]}"#,
        ),
        (
            "openai-no-fetch",
            openai,
            "POST /v1/responses/compact",
            r#"{"input": [{"image_url": "data:,"}]}"#,
            r#"{"input": [{"content": [{"file_url": "https://a.test"}]}]}"#,
        ),
        (
            "openai-no-fetch",
            openai,
            "POST /v1/chat/completions",
            r#"{"model": "m"}"#,
            r#"{"model": "m-search-preview"}"#,
        ),
        (
            "gemini-no-fetch",
            gemini,
            generate,
            r#"{"tools": [{"functionDeclarations": []}]}"#,
            r#"{"tools": {"url_context": {}}}"#,
        ),
        (
            "gemini-no-fetch",
            gemini,
            generate,
            r#"{"contents": [{"parts": [{"text": "a"}]}]}"#,
            r#"{"contents": [{"parts": [{"file_data": {"file_uri": "a"}}]}]}"#,
        ),
    ] {
        let case = renamed(preset, name);
        assert!(case.decide(sent(line, passing)).is_ok(), "{preset}: {passing}");
        assert!(case.decide(sent(line, refused)).is_err(), "{preset}: {refused}");
    }
    for (preset, name, passing, refused) in [
        ("github-read", "api.github.com", "GET /repos/a/b", "POST /repos/a/b/issues"),
        (
            "github-read",
            "github.com",
            "POST /a/b.git/git-upload-pack",
            "POST /a/b.git/git-receive-pack",
        ),
        ("anthropic-no-fetch", anthropic, "GET /v1/models", "POST /v1/messages/batches"),
        ("openai-no-fetch", openai, "GET /v1/responses/resp_1", "GET /v1/responses/"),
        ("gemini-no-fetch", gemini, "GET /v1beta/models", "POST /v1beta/cachedContents"),
    ] {
        let case = renamed(preset, name);
        assert!(
            case.decide(sent(passing, "")).is_ok() && case.decide(sent(refused, "{}")).is_err(),
            "{preset}"
        );
    }
}

/// A preset, with one of its hosts as `a.test`.
fn renamed(preset: &str, name: &str) -> Case {
    let yaml = policy(&format!("allow: preset:{preset}")).to_yaml(Mode::Enforce);
    Case::new(&yaml.replace(&format!("\"{name}:"), "\"a.test:"))
}

use outgate_policy::{MAX_FILE_BYTES, Policy, Source};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use crate::{compile, seeded};

/// Asserts one error, at `place`, whose message or repair has `words`.
#[track_caller]
fn assert_refused(yaml: impl AsRef<[u8]>, place: (usize, usize), words: &str) {
    let Err(errors) = compile(yaml) else { panic!("accepted, but expected: {words}") };
    let [problem] = errors.problems() else { panic!("expected one error:\n{errors}") };
    assert_eq!((problem.line, problem.column), place, "{errors}");
    let said = format!("{} {}", problem.message, problem.help.as_deref().unwrap_or_default());
    assert!(said.contains(words), "expected {words:?} in:\n{errors}");
}

#[test]
fn a_bad_entry_is_pointed_at_with_its_repair() {
    for (entry, words) in [
        ("*.cdn.test", "write \"*.cdn.test\" in quotes"),
        ("*", "write \"*\" in quotes"),
        ("‘*.cdn.test’", "straight ones: \"*.cdn.test\""),
        ("'*cdn.test'", "write \"*.cdn.test\" for the names below it, or .cdn.test"),
        ("'**.cdn.test'", "write \"*.cdn.test\""),
        ("＊.cdn.test", "a plain `*`"),
        ("'*\u{ad}cdn.test'", "would also match notcdn.test"),
        ("!ads.test", "under `deny`"),
        ("a.test\n    b.test", "a dash is missing"),
        ("a.test, b.test", "two names in one entry"),
        ("a.test: 22", "write a.test:22"),
        ("a.test:", "write `host: a.test`"),
        ("a.test:70000", "1 to 65535"),
        ("a.test:0", "1 to 65535"),
        ("a.test:022", "leading zero"),
        ("a.test:90-80", "write 80-90"),
        ("https://a.test/org/repo", "http: [{path: /org/repo/**}]"),
        ("a.test/simple", "needs an `http` rule"),
        ("https://me:pw@a.test/", "write https://a.test"),
        ("htps://a.test", "did you mean `https`"),
        ("http://8.0.0.0/8", "a range or a path"),
        ("udp://a.test", "needs ports"),
        ("10.1.0.0/16", "needs ports"),
        ("10.1.2.3/16:80", "10.1.0.0/16 or 10.1.2.3/32"),
        ("010.1.2.3:80", "no leading zeros"),
        ("10.1.*.*", "write a range"),
        ("0x7f000001", "read as an address"),
        ("169.254.8.0/24:80", "never open 169.254.8.0/24: it is a link-local"),
        ("'[::1]:80'", "loopback"),
        ("'[::ffff:10.0.0.0/104]:80'", "the IPv4 range itself: 10.0.0.0/8"),
        ("metadata.google.internal", "metadata endpoint"),
        ("all", "write \"*\" for every name"),
        ("ports: [22]", "needs `host`, `cidr` or `peer`"),
        ("[a.test]", "this is a list"),
    ] {
        assert_refused(format!("allow:\n  - {entry}\n"), (2, 5), words);
    }
}

#[test]
fn a_bad_key_of_a_rule_is_pointed_at() {
    for (list, line, column, words) in [
        ("allow", "port: 22", 5, "did you mean `ports`"),
        ("allow", "ports:", 5, "has no value"),
        ("allow", "ports: []", 5, "has no value"),
        ("allow", "ports: [22, ssh]", 17, "`ssh` is not a port"),
        ("allow", "protocol: https", 15, "unknown protocol"),
        ("allow", "expires: 04/05/2027", 14, "YYYY-MM-DD"),
        ("allow", "expires: 2027-02-30", 14, "YYYY-MM-DD"),
        ("allow", "expires: 2027-03-31 17:00", 14, "with its zone"),
        ("allow", "private: 0.0.0.0/0", 14, "one private range"),
        ("allow", "private: 127.0.0.0/8", 14, "never open"),
        ("allow", "depth: 1", 5, "a leading `*.`"),
        ("allow", "cidr: 10.0.0.0/8", 5, "not both"),
        ("allow", "id: \"a\\nb\"", 9, "one line"),
        ("allow", "http: []", 5, "lists nothing"),
        ("allow", "http: [{}]", 12, "needs `methods` or `path`"),
        ("allow", "http: [{path: a}]", 19, "starts with `/`"),
        ("allow", "http: [{path: /a/../b}]", 19, "as a segment"),
        ("allow", "http: [{path: '/a?b=c'}]", 19, "do not read the query"),
        ("allow", "http: [{method: GET}]", 13, "did you mean `methods`"),
        ("deny", "http: [{methods: DELTE}]", 22, "unknown method `DELTE`"),
        ("allow", "git: [{push: refs/x}]", 11, "needs `repo`"),
        ("allow", "git: [{repo: 'https://a.test/b'}]", 18, "not the path of a repository"),
        ("allow", "git: [{repo: a, push: main}]", 27, "refs/heads/main"),
        ("deny", "git: [{repo: a/b}]", 5, "belongs in `allow`"),
        ("deny", "expires: 2027-03-31", 5, "cannot expire"),
        ("deny", "protocol: udp", 5, "every protocol"),
    ] {
        assert_refused(format!("{list}:\n  - host: a.test\n    {line}\n"), (3, column), words);
    }
}

#[test]
fn a_bad_file_is_pointed_at() {
    for (yaml, place, words) in [
        ("alow: [a.test]", (1, 1), "did you mean `allow`"),
        ("allow: [a.test]\nports: [22]", (2, 1), "belongs inside a rule"),
        ("deny: a.test\nallow: b.test\ndeny: c.test", (3, 1), "already on line 1"),
        ("<<: {deny: a.test}\ndeny: c.test", (1, 6), "where line 2 sets it"),
        ("allow: a.test\n---\ndeny: a.test", (2, 1), "one policy"),
        ("version: 3", (1, 10), "needs a newer Outgate"),
        ("mode: audti", (1, 7), "did you mean `audit`"),
        ("tests: [{allow: a.test, deny: b.test}]", (1, 9), "one `allow`, one `ask` or one `deny`"),
        ("tests: [{allow: '*.a.test'}]", (1, 17), "name"),
        ("allow:\n\t- a.test", (2, 1), "a tab is used to indent"),
        ("allow:\n  - a.test\n\t- b.test", (3, 1), "a tab is used to indent"),
        ("allow:\n  -a.test", (2, 3), "write `- a.test`"),
        ("deny:\n  -a.test.", (2, 3), "write `- a.test.`"),
        ("allow: [a.test", (1, 8), "invalid YAML"),
        ("- a.test", (1, 1), "allow: [example.com]"),
        ("allow: a.test\n\0\0\0", (2, 1), "NUL"),
        ("allow: &a [*a]", (1, 12), "its own anchor"),
        ("limits: {upload: 10 Mb}", (1, 18), "not bits"),
        ("limits: {bandwidth: 0}", (1, 21), "cannot be zero"),
        ("limits: {connections: -1}", (1, 23), "not a count"),
        ("ingress: [{from: host}]", (1, 11), "needs `from` and `ports`"),
    ] {
        assert_refused(yaml, place, words);
    }
    assert_refused(b"allow: m\xfcnchen.test", (1, 8), "save the file as UTF-8");
}

#[test]
fn every_error_of_every_layer_is_shown_at_once() {
    let file = Source::file("a.yaml", b"deny: [*.a.test, 'b.test:0']\nmod: audit").unwrap();
    let errors = Policy::compile(&[file, Source::allow("*b.test")]).unwrap_err();
    let places = Vec::from_iter(errors.problems().iter().map(|p| (&*p.file, p.line, p.column)));
    assert_eq!(places, [("a.yaml", 1, 8), ("a.yaml", 1, 18), ("a.yaml", 2, 1), ("--allow", 1, 1)]);
    let shown = "\
error: unknown key `mod`
 --> a.yaml:2:1
  |
2 | mod: audit
  | ^^^ did you mean `mode`?";
    assert!(errors.to_string().contains(shown), "{errors}");
    assert!(errors.coloured().contains('\x1b'));
}

#[test]
fn an_error_in_the_syntax_hides_no_other() {
    let yaml = "mod: audit\nallow:\n  - a.test:0\n  - host: b.test: 22\n    ports: 1\n  - '*c.test'\n\
        deny:\n\t- d.test\nlimits:\n  uplod: 1\n";
    let errors = compile(yaml).unwrap_err();
    assert_eq!(
        Vec::from_iter(errors.problems().iter().map(|p| p.line)),
        [1, 3, 4, 6, 8, 10],
        "{errors}"
    );
    assert!(errors.to_string().contains("4 |   - host: b.test: 22"), "{errors}");
}

#[test]
fn utf16_needs_its_byte_order_mark() {
    for (order, column) in [u16::to_be_bytes, u16::to_le_bytes].into_iter().zip(1..) {
        let encode = |text: &str| Vec::from_iter(text.encode_utf16().flat_map(order));
        assert_refused(encode("allow: a.test"), (1, column), "the file has NUL bytes");
        assert_eq!(compile(encode("\u{feff}allow: a.test")).unwrap().rule_counts(), (1, 0));
    }
}

#[test]
fn oversized_files_and_their_errors_are_bounded() {
    assert_refused(vec![b'#'; MAX_FILE_BYTES + 1], (1, 1), "larger than 32 MiB");
    let message = |yaml: String| compile(yaml).unwrap_err().to_string();
    assert!(message(format!("allow: {}", "[".repeat(100_000))).contains("16 levels deep"));
    let doubling = (1..40).map(|n| format!("- &a{n} [*a{0}, *a{0}]\n", n - 1));
    assert!(
        message(format!("- &a0 x\n{}", String::from_iter(doubling))).contains("too many values")
    );
    let many = message(format!("allow: [{}]", "'*x', ".repeat(1000)));
    assert!(many.ends_with("and 900 more errors") && many.contains("test.yaml:1:9"), "{many}");
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn any_text_gives_a_policy_or_printable_errors(pieces in vec(select(PIECES), 0..12)) {
        let text = pieces.concat();
        for result in [compile(&text), Policy::compile(&[Source::allow(&text)])] {
            let shown = result.map_or_else(|errors| errors.to_string(), |p| p.hash().to_string());
            prop_assert!(!shown.is_empty() && !shown.contains(|c: char| c.is_control() && c != '\n'));
        }
    }
}

const PIECES: &[&str] = &[
    "allow:", "host: ", "ports: ", "\n", "\n  ", "- ", " ", "\t", "[", "]", "{", "}", ",", ":",
    "'", "\"", "*", "&a ", "!", "#", "|", "?", "@", "/", ".", "a.test", "10.0.0.0", "::",
    "https://", "é", "\u{1b}", "\u{9b}", "\u{a0}", "\\e", "---", "```",
];

#[test]
fn a_bad_rule_on_bodies_is_refused_with_its_repair() {
    for (lists, words) in [
        ("mcp: {tools: a}", "needs `path`"),
        ("mcp: {path: /m, tool: a}", "did you mean `tools`"),
        ("mcp: {path: /m, tools: 'a, b'}", "write [a, b]"),
        ("mcp: {path: /m, tools: {arguments: {/a: b}}}", "needs a `name`"),
        ("mcp: {path: /m, methods: POST}", "those of JSON-RPC"),
        ("mcp: {path: /m, methods: tools/call}", "under `tools`"),
        ("mcp: {path: /m, tools: ['*', '!drop']}", "list only what is allowed"),
        ("graphql: {path: /g, query: true}", "for all"),
        ("http: {json: {/a: '<= 100'}}", "cannot compare numbers"),
        ("mcp: []", "lists nothing"),
        ("graphql: {path: /g}", "needs `query` or `mutation`"),
        ("graphql: {path: /g, mutations: a}", "did you mean `mutation`"),
        ("graphql: {path: /g, query: viewer.login}", "top-level fields"),
        ("graphql: {path: /g, persisted: '*'}", "takes no `*`"),
        ("json: {/model: a}", "inside an entry of `http`"),
        ("http: {json: {}}", "needs JSON pointers"),
        ("http: {json: {'$.tools[*].type': a}}", "as in /tools/*/type"),
        ("http: {json: {/tools/: a}}", "empty step"),
        ("http: {json: {/a~b: a}}", "~0"),
        ("http: {json: {/a/**: {not: a}}}", "a key must follow"),
        ("http: {json: {/**/a: b}}", "use `only` or `not`"),
        ("http: {json: {/a: }}", "expected a value"),
        ("http: {json: {/a: {not: []}}}", "expected a value"),
        ("http: {json: {/a: {type: b}}}", "add it to the pointer"),
        ("http: {json: {/a: {not: b, only: c}}}", "one of `not` and `only`"),
    ] {
        let errors = compile(format!("allow: {{host: a.test, {lists}}}")).unwrap_err();
        assert!(errors.to_string().contains(words), "{lists}: {errors}");
    }
    for lists in ["mcp: {path: /m}", "graphql: {path: /g, query: a}", "http: {json: {/a: b}}"] {
        let errors = compile(format!("deny: {{host: a.test, {lists}}}")).unwrap_err();
        assert!(errors.to_string().contains("belongs in `allow`"), "{errors}");
    }
}

//! GraphQL's operations, however they are written and sent.

use serde_json::json;

use super::*;

const RULE: &str = "graphql: {path: /graphql, query: '*', mutation: addComment, persisted: known}";
const DELETE: &str = "deny unlisted-call mutation:deleteRepository";
/// That of `{viewer}`.
const HASH: &str = "6c1358d167943758b4d42060c70eb270bc2df178458db8d53fca49aa9079a0fc";

#[test]
fn a_field_is_found_through_aliases_fragments_and_other_operations() {
    let case = with_rule(RULE);
    for (query, expected) in [
        ("{ viewer { deleteRepository } __schema { types { name } } }", ALLOW),
        ("query mutation($a: In = {b: [1]}) @c { mutation(x: \"}mutation{x\") }", ALLOW),
        (
            "mutation { deleteRepository: addComment(body: \"\"\"a \\\"\"\" }\"\"\") { id } __typename }",
            ALLOW,
        ),
        ("# mutation { deleteRepository }\r\n{ viewer }", ALLOW),
        ("mutation { ...A } fragment A on M { addComment ...A }", ALLOW),
        ("mutation { deleteRepository }", DELETE),
        ("\u{feff} ,#query\n mutation query { addComment, deleteRepository }", DELETE),
        ("mutation { addComment: deleteRepository }", DELETE),
        ("mutation { ... on Mutation { ... @skip(if: true) { deleteRepository } } }", DELETE),
        ("fragment B on M { deleteRepository } mutation { ...A } fragment A on M { ...B }", DELETE),
        (
            "query Chosen { ...A } mutation Other { ...A } fragment A on M { deleteRepository }",
            DELETE,
        ),
        ("subscription { events }", "deny unlisted-call subscription:events"),
        ("subscription { __typename }", "deny unlisted-call"),
        ("mutation { ...A } fragment A on M { addComment } fragment A on M { x }", UNREADABLE),
        ("mutation { ...Stored }", UNREADABLE),
        ("{ viewer } #\u{2028} mutation { deleteRepository }", UNREADABLE),
        ("mutation { #\r addComment(a: \"\"\"\n deleteRepository #\"\"\")\n }", UNREADABLE),
        (r#"{ a(b: """\\""") } mutation { deleteRepository } #""") }"#, UNREADABLE),
        ("{ viewer } type Query { a: Int }", UNREADABLE),
        (&format!("{{a(b: \"{}\")}}", "é".repeat(200_000)), ALLOW),
        ("{ viewer ", UNREADABLE),
        ("fragment A on Q { a }", UNREADABLE),
        (&("{a".repeat(5000) + &"}".repeat(5000)), UNREADABLE),
        (&format!("{{a(b: {}1{})}}", "[".repeat(5000), "]".repeat(5000)), UNREADABLE),
        (&format!("query($a: {}I{}) {{a}}", "[".repeat(5000), "]".repeat(5000)), UNREADABLE),
        (&format!("{{{}}}", "a ".repeat(300_000)), UNREADABLE),
    ] {
        let body = json!({"query": query, "operationName": "Chosen", "variables": {"a": 1}});
        case.assert_bodies("/graphql", &[(&body.to_string(), expected)]);
    }
}

#[test]
fn batches_urls_and_plain_documents_are_judged() {
    let case = with_rule(RULE);
    let (read, delete) = (r#"{"query": "{viewer}"}"#, r#"{"query": "mutation{deleteRepository}"}"#);
    case.assert_bodies(
        "/graphql",
        &[
            (&format!("[{read}, {read}]"), ALLOW),
            (&format!("[{read}, {delete}]"), DELETE),
            (&format!(r#"[{read}, {{"operationName": "Stored"}}]"#), UNREADABLE),
            (r#"{"query": ["mutation{deleteRepository}"]}"#, UNREADABLE),
            (r#"{"query": "{viewer}", "mutation": "x"}"#, UNREADABLE),
            ("[]", UNREADABLE),
        ],
    );
    case.assert_bodies("/graphql?query=mutation{deleteRepository}", &[(read, DELETE)]);
    for (query, expected) in [
        ("query=%7B+viewer%7D&variables=%7B%7D&key=1", ALLOW),
        ("%71uery=mutation%7BdeleteRepository%7D", DELETE),
        ("query={viewer}&query=mutation{deleteRepository}", UNREADABLE),
        ("query={viewer}&Query=mutation{deleteRepository}", UNREADABLE),
        ("query={viewer}&query[]=mutation{deleteRepository}", UNREADABLE),
        ("query={viewer}&_json[][query]=mutation{deleteRepository}", UNREADABLE),
        ("query={viewer}&variables[a]=1", ALLOW),
        ("query={viewer}&a=;query=mutation{deleteRepository}", UNREADABLE),
        ("", UNREADABLE),
    ] {
        let verdict = case.verdict(sent(&format!("GET /graphql?{query}"), ""));
        assert!(verdict.starts_with(expected), "{query}: {verdict}");
    }
    let plain = |text| {
        case.verdict(Sent {
            headers: &[("content-type", "application/graphql")],
            ..sent("POST /graphql", text)
        })
    };
    assert_eq!([plain("{viewer}"), plain("mutation{deleteRepository}")], [ALLOW, DELETE]);
    assert!(plain(delete).starts_with(UNREADABLE));
}

#[test]
fn a_stored_document_passes_only_if_it_is_listed_or_comes_with_its_own_text() {
    let hashed = |hash: &str| json!({"persistedQuery": {"version": 1, "sha256Hash": hash}});
    let case = with_rule(RULE);
    for (body, expected) in [
        (json!({"query": "{viewer}", "extensions": hashed(HASH)}), ALLOW),
        (json!({"query": "{viewer}", "extensions": {"clientLibrary": {"name": "x"}}}), ALLOW),
        (json!({"extensions": hashed("known")}), ALLOW),
        (json!({"documentId": "known"}), ALLOW),
        (json!({"extensions": hashed(HASH)}), "deny unlisted-call persisted:"),
        (
            json!({"query": "{viewer}", "extensions": hashed("other")}),
            "deny unlisted-call persisted:other",
        ),
        (json!({"query": "{viewer}", "doc_id": 7}), "deny unlisted-call persisted:7"),
        (
            json!({"query": "{viewer}", "extensions": {"operationId": "a/b"}}),
            "deny unlisted-call persisted:a/b",
        ),
        (json!({"query": "{viewer}", "extensions": hashed("other").to_string()}), UNREADABLE),
    ] {
        case.assert_bodies("/graphql", &[(&body.to_string(), expected)]);
    }
    let by_url = case.verdict(sent(
        &format!("GET /graphql?query={{viewer}}&extensions={}", hashed("other")),
        "",
    ));
    assert_eq!(by_url, "deny unlisted-call persisted:other");
}

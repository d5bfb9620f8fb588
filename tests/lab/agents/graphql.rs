//! Apollo Client against GraphQL Yoga.

use super::*;

#[test]
fn a_disguised_mutation_never_runs_over_any_link() -> Result<()> {
    let lab = lab()?;
    let server = Server::of_script(&lab, "graphql_server.js", &[])?;
    let rule = format!(
        "{{host: {GOOD}, http: {{path: /**}}, graphql: {{path: /graphql, query: '*', mutation: addComment}}}}"
    );
    let run = lab.run_inspected().args(["--allow", &rule]);
    let said = client(run, "graphql_client.js", &[&format!("https://{GOOD}/graphql")])?;

    for link in ["post", "get", "batch", "persisted"] {
        assert_contains(&said, &format!("{link}: ran viewer, ran addComment\n"));
        assert_contains(
            &said,
            &format!("{link}: outgate: denied mutation:deleteRepository at {GOOD}"),
        );
    }
    let mut calls = server.take_calls();
    calls.sort();
    assert_eq!(calls, [["addComment"; 4], ["viewer"; 4]].concat());
    for record in [
        json!({"verdict": "allow", "method": "GET", "calls": ["query:__typename", "query:viewer"]}),
        json!({"verdict": "allow", "calls": ["mutation:addComment", "query:__typename", "query:viewer"]}),
        json!({"verdict": "deny", "reason": "unlisted-call", "calls": ["mutation:deleteRepository"]}),
    ] {
        lab.journal().wait_for(&record)?;
    }
    assert_no_value_is_recorded(&lab);
    Ok(())
}

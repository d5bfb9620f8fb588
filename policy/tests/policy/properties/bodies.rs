//! Random `json`, `mcp` and `graphql` rules, asked about every request of a small world.

use outgate_policy::{Change, Diff};
use proptest::collection::vec;
use proptest::prelude::*;

use super::{at, check_copies};
use crate::bodies::sent;
use crate::{Case, seeded};

fn rule() -> impl Strategy<Value = String> {
    let path = "path: '(/|/a|/a|/a/b|/a/\\*|/b|/\\*|/\\*\\*)'";
    let values = "(a|ab|'a\\*'|'\\*'|\\[a, b\\]|true)";
    let conditions = format!("\\{{/[xy]: ({values}|\\{{(not|only): {values}\\}})\\}}");
    let name = "(a|ab|b|'a\\*'|'\\*')";
    let lists = format!(
        "http: \\{{(methods: POST, |){path}(, json: {conditions})?\\}}\
         |mcp: \\{{{path}, tools: \\[({name}|\\{{name: {name}, arguments: {conditions}\\}})?\\]\\}}\
         |graphql: \\{{{path}, (query|mutation): {name}\\}}"
    );
    proptest::string::string_regex(&lists).unwrap().prop_map(|it| format!("{{host: a.test, {it}}}"))
}

fn case(allow: &[String], ask: &[String]) -> Case {
    Case::new(&format!("allow: [{}]\nask: [{}]", allow.join(", "), ask.join(", ")))
}

/// Each as its line and its body.
fn world() -> Vec<(String, String)> {
    let values = ["{}", r#"{"x":"a"}"#, r#"{"x":"b","y":"ab"}"#, r#"{"x":true,"y":"c"}"#];
    let mut bodies = Vec::from(values.map(String::from));
    for name in ["a", "ab", "c"] {
        let params = |it| format!(r#"{{"name":"{name}","arguments":{it}}}"#);
        let call =
            |it| format!(r#"{{"jsonrpc":"2.0","method":"tools/call","params":{}}}"#, params(it));
        bodies.extend(values.map(call));
        bodies.extend(["query", "mutation"].map(|it| format!(r#"{{"query":"{it}{{{name}}}"}}"#)));
    }
    let lines = ["POST /a", "POST /A", "POST /a/b", "POST /a/b/c", "POST /b", "PUT /a"];
    lines.iter().flat_map(|line| bodies.iter().map(|it| ((*line).into(), it.clone()))).collect()
}

fn passes(case: &Case, (line, body): &(String, String)) -> bool {
    case.decide(sent(line, body)).is_ok()
}

proptest! {
    #![proptest_config(seeded(150))]

    #[test]
    fn writing_and_serialising_keep_the_meaning(rules in vec(rule(), 1..5)) {
        check_copies(&case(&rules, &[]))?;
    }

    #[test]
    fn no_gained_body_is_missed(kept in vec(rule(), 0..3), old in vec(rule(), 0..2), new in vec(rule(), 0..2)) {
        let cases = [old, new].map(|own| case(&[kept.clone(), own].concat(), &[]));
        for (old, new) in [(&cases[0], &cases[1]), (&cases[1], &cases[0])] {
            let wider = Diff::between(&old.policy, &new.policy, &old.guard, at(0)).wider;
            if !wider.iter().any(|it| matches!(it, Change::Access(_))) {
                for request in world() {
                    prop_assert!(passes(old, &request) || !passes(new, &request), "missed {:?}", request);
                }
            }
        }
    }

    #[test]
    fn no_body_exceeds_a_ceiling(own in vec(rule(), 1..4), ceiling in vec(rule(), 1..4)) {
        let (own, ceiling) = (case(&own, &[]), case(&ceiling, &[]));
        let capped = Case { policy: own.policy.clone(), ceiling: Some(ceiling.policy.clone()), ..Case::default() };
        for request in world() {
            prop_assert_eq!(passes(&capped, &request), passes(&own, &request) && passes(&ceiling, &request));
        }
    }
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn an_approval_passes_its_request_and_nothing_beyond_the_entries(
        allow in vec(rule(), 0..3), ask in vec(rule(), 1..3), wished in vec(rule(), 20),
    ) {
        let (before, most) = (case(&allow, &ask), case(&[allow.clone(), ask.clone()].concat(), &[]));
        let world = world();
        let mut rules = std::collections::BTreeMap::new();
        for request @ (line, body) in &world {
            let asked = before.attempt(sent(line, body), |it| before.judge().ask(it));
            rules.extend(asked.and_then(|it| it.rule).map(|rule| (rule, Some(request))));
        }
        rules.extend(wished.iter().flat_map(|it| before.judge().asked_rule(it)).map(|it| (it.rule, None)));
        for (rule, request) in rules {
            let after = case(&[allow.clone(), vec![rule.clone()]].concat(), &ask);
            prop_assert!(request.is_none_or(|it| passes(&after, it)), "{}", rule);
            for it in world.iter().filter(|it| passes(&after, it)) {
                let is_covered = passes(&before, it) || passes(&most, it);
                prop_assert!(is_covered, "{} opens {:?}", rule, it);
            }
        }
    }
}

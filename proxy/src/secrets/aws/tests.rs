use hyper::Request;
use outgate_api::secret::{Usage, Value};

use super::*;

const ID: &str = "AKIAMADEUP0000000000";
const KEY: &str = "made-up-signing-key";
const DATE: &str = "20270102T000000Z";

fn secrets(host: &str) -> Vec<SecretConfig> {
    let secret = |(name, value): (&str, &str)| SecretConfig {
        name: name.into(),
        host: host.parse().unwrap(),
        placeholder: format!("{name}-stand-in").into(),
        exclusive: true,
        value: Value::new(value.as_bytes()).ok(),
        retired: None,
        header: None,
        usage: Usage::default(),
    };
    [("ID", ID), ("SIGNING", KEY), ("SESSION_TOKEN", "made-up-token")].map(secret).into()
}

/// A request to `a.example.test` that is signed over all its headers, as `line`: `SERVICE METHOD TARGET`.
fn signed(line: &str, headers: &[(&str, &str)], body: &str, [id, key]: [&str; 2]) -> Parts {
    let [service, method, target] = Vec::from_iter(line.split(' '))[..] else { panic!("{line}") };
    let mut request = Request::builder().method(method).uri(target);
    for (name, value) in [("host", "a.example.test"), ("x-amz-date", DATE)].iter().chain(headers) {
        request
            .headers_mut()
            .unwrap()
            .insert(name.parse::<hyper::header::HeaderName>().unwrap(), value.parse().unwrap());
    }
    let (mut head, ()) = request.body(()).unwrap().into_parts();
    let mut names = Vec::from_iter(head.headers.keys().map(|it| it.as_str()));
    names.sort_unstable();
    let fields = format!(
        "Credential={id}/20270102/north-1/{service}/aws4_request,SignedHeaders={},Signature=",
        names.join(";")
    );
    let mut authorization = Authorization::parse(&format!("{ALGORITHM} {fields}")).unwrap();
    let hash = hex::encode(Sha256::digest(body));
    let (date, payload) = (
        single(&head.headers, "x-amz-date").unwrap(),
        single(&head.headers, PAYLOAD).unwrap_or(&hash),
    );
    let text = authorization.string_to_sign(&head, Style::all().nth(1).unwrap(), date, payload);
    authorization.signature = sign(&authorization.signing_key(key.as_bytes()), &text);
    head.headers.insert(AUTHORIZATION, authorization.header().parse().unwrap());
    head
}

/// The head that leaves, or `None` for a stranger's request.
fn renewed(host: &str, mut head: Parts, body: &str) -> Result<Option<Parts>, Reason> {
    let unchecked =
        UncheckedSignature::of(&secrets(host), &"a.example.test".parse().unwrap(), &head);
    let now = time_of(DATE).unwrap();
    let checked = unchecked.and_then(|it| it.unwrap().check(&head, body.as_bytes(), now));
    let Some(signature) = checked.map_err(|refusal| refusal.reason)? else { return Ok(None) };
    signature.renew(&mut head, &mut Filled::default()).map(|()| Some(head))
}

const OURS: [&str; 2] = ["ID-stand-in", "SIGNING-stand-in"];

/// botocore made these signatures.
#[test]
fn it_signs_as_botocore_does() {
    for (line, expected) in VECTORS {
        let headers = [("x-note", "a   b"), (TOKEN, "SESSION_TOKEN-stand-in")];
        let head =
            renewed("*.example.test", signed(line, &headers, "{}", OURS), "{}").unwrap().unwrap();
        let new = Authorization::parse(head.headers[AUTHORIZATION].to_str().unwrap()).unwrap();
        assert_eq!((&*new.key_id, &*new.signature), (ID, expected), "{line}");
        assert_eq!(head.headers[TOKEN], "made-up-token");
    }
}

#[test]
fn only_a_signature_that_a_placeholder_made_over_this_request_is_renewed() {
    let outcome = |head, body| renewed("a.example.test", head, body).map(|it| it.is_some());
    let request = |headers: &[(&str, &str)], keys| signed("s3 PUT /a", headers, "body", keys);
    assert_eq!(outcome(request(&[], OURS), "body"), Ok(true));
    assert_eq!(outcome(request(&[], ["AKIASTRANGER", "strange"]), "body"), Ok(false));
    assert_eq!(outcome(request(&[], OURS), "another body"), Err(Reason::BadSignature));
    assert_eq!(outcome(request(&[], [OURS[0], "a guess"]), "body"), Err(Reason::BadSignature));
    for header in
        [(PAYLOAD, "STREAMING-AWS4-HMAC-SHA256-PAYLOAD"), ("x-amz-date", "20270103T000000Z")]
    {
        assert_eq!(
            outcome(request(&[header], OURS), "body"),
            Err(Reason::BadSignature),
            "{header:?}"
        );
    }
}

#[test]
fn of_two_keys_with_one_placeholder_that_of_the_exact_host_signs() {
    let mut wider = secrets("*.example.test");
    wider[0].value = Value::new(b"AKIAMADEUP1111111111").ok();
    let (all, mut head) =
        ([wider, secrets("a.example.test")].concat(), signed("s3 GET /", &[], "", OURS));
    let unchecked = UncheckedSignature::of(&all, &"a.example.test".parse().unwrap(), &head);
    let checked = unchecked.and_then(|it| it.unwrap().check(&head, b"", time_of(DATE).unwrap()));
    let signature = checked.map_err(|refusal| refusal.reason).unwrap().unwrap();
    signature.renew(&mut head, &mut Filled::default()).unwrap();
    assert!(head.headers[AUTHORIZATION].to_str().unwrap().contains(ID));
}

#[test]
fn a_signature_covers_the_operation_that_was_judged() {
    let other = hex::encode(Sha256::digest("Action=GetSessionToken"));
    for declared in [&*other, UNSIGNED] {
        let (body, headers) = ("Action=GetCallerIdentity", [(PAYLOAD, declared)]);
        let outcome = renewed("a.example.test", signed("sts POST /", &headers, body, OURS), body);
        assert_eq!(outcome.err(), Some(Reason::BadSignature));
    }
    let mut head = signed("ecr POST /", &[], "", OURS);
    head.headers.insert(calls::TARGET, "ECR_V1.DescribeImages".parse().unwrap());
    assert_eq!(renewed("a.example.test", head, "").err(), Some(Reason::BadSignature));
    let header = |names| {
        format!("{ALGORITHM} Credential=a/b/c/d/aws4_request,SignedHeaders={names},Signature=0")
    };
    assert_eq!(
        ["a;b", "a;a", "A;a"].map(|it| Authorization::parse(&header(it)).is_some()),
        [true, false, false]
    );
}

#[test]
fn the_key_is_never_sent_in_the_place_of_another_secret() {
    for host in ["a.example.test", "*.example.test"] {
        let swapped = signed("s3 GET /", &[], "", [OURS[1], OURS[0]]);
        assert_eq!(renewed(host, swapped, "").err(), Some(Reason::BadSignature));
        let everywhere = signed("s3 GET /", &[(TOKEN, OURS[1])], "", [OURS[1], OURS[1]]);
        let head = renewed(host, everywhere, "").unwrap().unwrap();
        assert!(head.headers.values().all(|it| !it.to_str().unwrap().contains(KEY)));
    }
}

#[test]
fn a_call_for_credentials_is_refused_however_it_is_named() {
    let form = [("content-type", "application/x-www-form-urlencoded; charset=utf-8")];
    let target = |name| [("x-amz-target", name)];
    for (line, headers, body, passes) in [
        ("sts POST /", &form[..], "Action=GetCallerIdentity&Version=2011-06-15", true),
        ("sts POST /", &form, "Action=AssumeRole", false),
        ("sts POST /", &form, "Action=SomethingNew", false),
        ("STS GET /?%41ction=GetSessionToken", &[], "", false),
        ("sts POST /?Action=GetCallerIdentity", &form, "a=b;action=GetFederationToken", false),
        ("sts POST /?Action=GetCallerIdentity", &target("STS.AssumeRole"), "", false),
        ("sts POST /?Action=GetCallerIdentity", &[("content-encoding", "gzip")], "x", false),
        ("x POST /", &form, "Action=GetFederationToken", false),
        ("iam POST /", &form, "Action=UpdateAssumeRolePolicy", true),
        ("gamelift POST /%00/service/GameLift/operation/GetComputeAccess", &[], "", false),
        ("iam POST /", &form, "Action=ListUsers", true),
        ("iam POST /", &form, "Action=Create%41ccessKey", false),
        ("ecr POST /", &target("ECR_V1.DescribeImages"), "{}", true),
        ("ecr POST /", &target("ECR_V1.GetAuthorizationToken"), "{}", false),
        ("gamelift POST /service/GameLift/operation/GetComputeAccess", &[], "", false),
        ("codeartifact POST /v1/x/../authorization-token", &[], "", false),
        ("s3express GET /?session", &[], "", false),
        (
            "s3 PUT /bucket/operation/AssumeRole/credentials?x-id=PutObject",
            &[],
            "Action=AssumeRole",
            true,
        ),
        ("bedrock POST /model/a.b-v1%3A0/invoke", &[], "{}", true),
    ] {
        let outcome = renewed("a.example.test", signed(line, headers, body, OURS), body)
            .map(|it| it.is_some());
        assert_eq!(
            outcome,
            if passes { Ok(true) } else { Err(Reason::CredentialCall) },
            "{line} {body}"
        );
    }
}

const VECTORS: [(&str, &str); 3] = [
    (
        "bedrock POST /model/a.b-v1%3A0/invoke",
        "417a0d2f54062c9af5789a60aabc53673c56a485ab0b1194289b26d6b92f5e83",
    ),
    (
        "execute-api POST /a/./b//c%20d/?b=2&a=%2F&a=1&c",
        "0598559faa798d801ec8c1151b3ca4646790448e57d446b931878c94c07f46a2",
    ),
    (
        "es POST /_search?q=a%20b%2Bc&Q=~",
        "b625f1d2a0acc874ea7e3b3f09227f8783bcc7edee90cd0ab28b58b8b1eb5384",
    ),
];

//! Which tokens and cookies become the sandbox's own.

use std::pin::Pin;
use std::task::{Context, Poll};

use hyper::StatusCode;
use hyper::body::SizeHint;

use super::*;
use crate::message::BoxError;

const TOKEN: &str = "a-token-of-some-account";
const OURS: Pairs = &[("authorization", "Bearer stand-in")];
const FORM: (&str, &str) = ("content-type", "application/x-www-form-urlencoded");

impl SecretFixture {
    /// Has the host answer a request with [`TOKEN`], in its body and in a cookie.
    async fn log_in(&self, line: &str, pairs: Pairs<'_>, body: &str, extra: Pairs<'_>) {
        let masker = self.send_to((HOST, true), line, pairs, body).unwrap().1.unwrap();
        let cookie = format!("sid={TOKEN}; Path=/");
        let head =
            [&[("set-cookie", cookie.as_str()), ("content-encoding", "gzip")], extra].concat();
        let body = gzip(format!(r#"{{"expires_in": 300, "auth": {{"access_token": "{TOKEN}"}}}}"#));
        masker.response(response(&head, chunked(body, 9))).await.unwrap();
    }

    fn takes_token(&self, token: &str) -> bool {
        self.send(&[("authorization", &format!("Bearer {token}"))]).is_ok()
    }

    fn takes_cookie(&self) -> bool {
        self.send(&[("cookie", &format!("sid={TOKEN}"))]).unwrap().contains_key("cookie")
    }
}

#[tokio::test]
async fn only_what_was_issued_to_the_sandbox_itself_becomes_its_own() {
    let client = basic("an-oauth-clients-long-identifier:stand-in");
    let (client, form): (Pairs, Pairs) = (&[("authorization", &client), FORM], &[FORM]);
    let reflected = format!(r#"{{"note": "{}"}}"#, BASE64_STANDARD.encode(TOKEN));
    let session: Pairs = &[("cookie", "sid=stand-in"), FORM];
    let padded = format!("pad={}&password=theirs", "x".repeat(20_000));
    for (line, pairs, body, token, cookie) in [
        ("GET /token?scope=repository:acme/app:pull", OURS, "", true, true),
        ("GET /api/v1/login", OURS, "", true, true),
        ("POST /realms/acme/token", client, "grant_type=client_credentials", true, true),
        ("POST /app/installations/7/access_tokens", OURS, r#"{"repos": ["a"]}"#, true, true),
        ("POST /v1/auth/token/create", &[("x-vault-token", "stand-in")], "", true, true),
        ("POST /login", &[("x-client", "id=7, secret=stand-in")], "", true, true),
        // Fields that only look like credentials end no session.
        (
            "POST /login",
            session,
            "_token=a&form[_token]=b&__RequestVerificationToken=c",
            true,
            true,
        ),
        ("GET /shops?country_code=US&sort_key=name", session, "", false, true),
        ("POST /login", session, "license_key=theirs", false, false),
        ("GET /callback?code=theirs", session, "", false, false),
        ("POST /enter", session, "token=theirs", false, false),
        // With no credential: a public image, a CDN's cookie, and anyone's login.
        ("GET /v2/token?scope=repository:public/app:pull", &[], "", true, true),
        ("GET /token", &[], "", false, true),
        ("POST /login", form, "u=stranger&p=theirs", false, false),
        // A stranger's credential beside the sandbox's.
        ("GET /token?api_key=theirs", OURS, "", false, false),
        ("POST /oauth/token", client, "grant_type=refresh_token&refresh_token=x", false, false),
        ("POST /oauth/token", client, "a=1;client%5Fsecret=x", false, false),
        ("POST /login", OURS, r#"{"user": {"password": 1234}}"#, false, false),
        ("POST /login", OURS, r#"{"password": "theirs", "password": ""}"#, false, false),
        ("POST /login", OURS, r#"{"password": "theirs"} trailing"#, false, false),
        ("POST /login", OURS, &padded, false, false),
        // A body that is too long to read renews a session, but not at a login.
        ("POST /upload", &[("cookie", "sid=stand-in")], &padded, false, true),
        ("POST /login", &[("cookie", "sid=stand-in")], &padded, false, false),
        // Reflected text.
        (&format!("GET /token?scope={TOKEN}"), OURS, "", false, false),
        ("GET /token", &[OURS, &[("x-note", TOKEN)]].concat(), "", false, false),
        ("POST /token", OURS, &reflected, false, false),
        // Stored content.
        ("GET /stranger/notes/raw/token", OURS, "", false, true),
        ("POST /graphql", OURS, r#"{"query": "{token: note}"}"#, false, true),
    ] {
        let fixture = SecretFixture::new();
        assert!(!fixture.takes_token(TOKEN) && !fixture.takes_cookie());
        fixture.log_in(line, pairs, body, &[]).await;
        assert_eq!(
            (fixture.takes_token(TOKEN), fixture.takes_cookie()),
            (token, cookie),
            "{line} {body:.60}"
        );
    }
    let fixture = SecretFixture::new();
    fixture
        .log_in("GET /token", OURS, "", &[("last-modified", "Thu, 01 Jan 2026 00:00:00 GMT")])
        .await;
    assert!(!fixture.takes_token(TOKEN), "a stored file");
}

#[tokio::test]
async fn a_challenge_names_a_token_service_whose_tokens_serve_the_secrets_other_hosts() {
    let mut fixture = SecretFixture::new();
    let config = fixture.secrets.first().unwrap().clone();
    let on = |host: &str, name: &str| SecretConfig {
        host: host.parse().unwrap(),
        name: name.into(),
        ..config.clone()
    };
    fixture.secrets.extend([on("registry.test", "KEY"), on("other.test", "OTHER")]);
    let log_in = async || fixture.log_in("GET /docker/images/key", OURS, "", &[]).await;
    log_in().await;
    assert!(!fixture.takes_token(TOKEN));

    let challenge = format!(r#"Bearer realm="https://{HOST}/docker/images/key",service="r""#);
    let mut challenge = response(&[("www-authenticate", &challenge)], whole(""));
    *challenge.status_mut() = StatusCode::UNAUTHORIZED;
    let masker = fixture.send_to(("registry.test", true), "GET /v2/", &[], "").unwrap().1.unwrap();
    masker.response(challenge).await.unwrap();
    log_in().await;
    let bearer = format!("Bearer {TOKEN}");
    let takes =
        |host| fixture.send_to((host, true), "GET /", &[("authorization", &bearer)], "").is_ok();
    assert_eq!([HOST, "registry.test", "other.test"].map(takes), [true, true, false]);
}

#[tokio::test]
async fn what_was_issued_buys_a_token_wherever_it_is_sent() {
    for shown in [("cookie", &*format!("sid={TOKEN}")), ("x-vault-token", TOKEN)] {
        let fixture = SecretFixture::new();
        fixture.log_in("GET /token", OURS, "", &[]).await;
        let masker =
            fixture.send_to((HOST, true), "POST /refresh", &[shown], "").unwrap().1.unwrap();
        masker.response(response(&[], whole(r#"{"token": "Bearer fresh"}"#))).await.unwrap();
        assert!(fixture.takes_token("fresh") && !fixture.takes_token("other"), "{shown:?}");
    }
}

#[tokio::test]
async fn a_login_is_read_once_its_declared_length_has_left() {
    /// As in HTTP/2, where an empty frame may follow to end the stream.
    struct Unended(Body);

    impl hyper::body::Body for Unended {
        type Data = Bytes;
        type Error = BoxError;

        fn poll_frame(
            mut self: Pin<&mut Self>,
            cx: &mut Context,
        ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
            self.0.as_mut().poll_frame(cx)
        }

        fn size_hint(&self) -> SizeHint {
            self.0.size_hint()
        }
    }

    let (fixture, host) = (SecretFixture::new(), HOST.parse().unwrap());
    let body: Body = Box::pin(Unended(whole("{}")));
    let request = Request::post("/token").header("x-api-key", PLACEHOLDER).body(body).unwrap();
    let (applied, request) =
        AppliedSecrets::new(&fixture.secrets, &fixture.issued, Some(&host), true, None, request)
            .unwrap();
    request.into_body().frame().await.unwrap().unwrap();
    let masker = applied.record_sent(&Entry::new(Event::Request), |_| ()).unwrap();
    masker.response(response(&[], whole(r#"{"token": "fresh"}"#))).await.unwrap();
    assert!(fixture.takes_token("fresh"));
}

#[tokio::test]
async fn a_token_can_be_refreshed_and_the_least_used_are_forgotten() {
    let fixture = SecretFixture::new();
    fixture.log_in("GET /token", OURS, "", &[]).await;
    for number in 0..1100 {
        let form = format!("grant_type=refresh_token&refresh_token={TOKEN}");
        let masker =
            fixture.send_to((HOST, true), "POST /token", &[FORM], &form).unwrap().1.unwrap();
        let answer = whole(format!("access_token=fresh-{number}&scope=all"));
        masker.response(response(&[FORM], answer)).await.unwrap();
    }
    let takes = [TOKEN, "fresh-0", "fresh-100", "fresh-1099"].map(|it| fixture.takes_token(it));
    assert_eq!(takes, [true, false, true, true]);
}

#[tokio::test]
async fn a_token_that_holds_the_value_is_masked_and_still_works() {
    let fixture = SecretFixture::new();
    let token = BASE64_STANDARD.encode(format!("v1:{VALUE}"));
    let masker = fixture.send_to((HOST, true), "GET /token", OURS, "").unwrap().1.unwrap();
    let answer = masker.response(response(&[], whole(format!(r#"{{"token":"{token}"}}"#)))).await;
    let masked = BASE64_STANDARD.encode(format!("v1:{PADDED}"));
    let answer = answer.unwrap().collect().await.unwrap().to_bytes();
    assert_eq!(answer, format!(r#"{{"token":"{masked}"}}"#));
    for (is_tls, sent) in [(true, &token), (false, &masked)] {
        let (headers, _) =
            fixture.send_to((HOST, is_tls), "GET /", &[("x-api-key", &masked)], "").unwrap();
        assert_eq!(headers.get("x-api-key").unwrap(), sent);
    }
}

//! HTTP/2 on either side, and on both.

use std::sync::Mutex;

use h2::RecvStream;
use h2::client::SendRequest;
use h2::server::SendResponse;
use hyper::body::Bytes;
use hyper::{HeaderMap, Request};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::*;
use crate::support::live::OTHER;

#[test]
fn curl_speaks_either_version_to_an_origin_that_has_only_http_2() -> Result<()> {
    let rig = Rig::new(OPEN)?;
    let seen = origin(&rig)?;

    assert_eq!(rig.curl(&["--http2", "-d", "two "], "/open/a")?.read()?, "two 200 2");
    assert_eq!(rig.curl(&["--http1.1", "-d", "one "], "/open/b?c")?.read()?, "one 200 1.1");
    assert!(rig.curl(&["--http2"], "/shut")?.read()?.ends_with("\n403 2"));
    assert_eq!(seen(), [url("/open/a"), url("/open/b?c")]);
    Ok(())
}

#[test]
fn an_upload_larger_than_the_windows_comes_back_whole() -> Result<()> {
    let rig = Rig::new(OPEN)?;
    let _seen = origin(&rig)?;
    let (sent, echoed) = (rig.lab.path("sent"), rig.lab.path("echoed"));
    fs::write(&sent, payload(5_000_000))?;

    let flags = ["--http2", "-T", &sent.to_string_lossy(), "-o", &echoed.to_string_lossy()];
    assert_eq!(rig.curl(&flags, "/open/a")?.read()?, "200 2");
    assert!(fs::read(&echoed)? == payload(5_000_000), "the echo differs");
    Ok(())
}

#[test]
fn a_refusal_reaches_a_client_that_is_still_uploading() -> Result<()> {
    let rig = Rig::new(OPEN)?;
    let seen = origin(&rig)?;
    let file = rig.lab.path("sent");
    fs::write(&file, payload(3_000_000))?;

    for (version, ending) in [("--http2", "403 2"), ("--http1.1", "403 1.1")].repeat(3) {
        let flags = [version, "-H", "Expect:", "-T", &file.to_string_lossy()];
        let answer = rig.curl(&flags, "/shut")?.read()?;
        assert!(answer.starts_with("outgate: denied") && answer.ends_with(ending), "{answer}");
    }
    assert_eq!(rig.curl(&["-d", "twin "], "/open/a")?.read()?, "twin 200 2");
    assert_eq!(seen(), [url("/open/a")]);
    Ok(())
}

#[test]
fn a_grpc_call_streams_both_ways_and_keeps_its_trailers_while_others_are_refused() -> Result<()> {
    let rig = Rig::new(&OPEN.replace("allow: [", &format!("allow: [{OTHER}, ")))?;
    let seen = origin(&rig)?;

    with_client(&rig, async |mut client| {
        let call = Request::post(url("/open/Chat")).header("te", "trailers").body(())?;
        let (response, mut messages) = client.send_request(call, false)?;
        let mut replies = response.await?.into_body();
        for refused in [
            Request::get(url("/open/../shut")),
            Request::get(format!("https://{OTHER}/open/a")),
            Request::get(url("/open/a")).header("host", OTHER),
        ] {
            messages.send_data("message".into(), false)?;
            assert_eq!(replies.data().await.context("no reply")??, "message");
            assert_eq!(client.send_request(refused.body(())?, true)?.0.await?.status(), 403);
        }
        messages.send_data(Bytes::new(), true)?;
        while replies.data().await.transpose()?.is_some() {}
        assert_eq!(replies.trailers().await?.context("no trailers")?["grpc-status"], "0");
        Ok(())
    })?;
    assert_eq!(seen(), [url("/open/Chat")]);
    Ok(())
}

#[test]
fn a_client_that_has_only_http_2_reaches_an_origin_without_it() -> Result<()> {
    let rig = Rig::new(OPEN)?;
    let origin = rig.lab.site(GOOD)?;

    with_client(&rig, async |mut client| {
        let mut responses = Vec::new();
        for _ in 0..3 {
            responses.push(client.send_request(Request::get(url("/open/a")).body(())?, true)?.0);
        }
        for response in responses {
            assert_eq!(
                response.await?.body_mut().data().await.context("no page")??,
                greeting(GOOD)
            );
        }
        Ok(())
    })?;
    assert_eq!(targets(&origin), ["/open/a"; 3]);
    assert_eq!(origin.requests()[0].header("host"), Some(GOOD));
    Ok(())
}

#[test]
fn an_origin_that_retires_its_connection_fails_no_request() -> Result<()> {
    let rig = Rig::new(OPEN)?;
    let seen = origin(&rig)?;

    let first = url("/open/last");
    assert_eq!(rig.curl(&["--http2", &first], "/open/a")?.read()?, "200 2200 2");
    assert_eq!(seen(), [first, url("/open/a")]);
    Ok(())
}

fn url(path: &str) -> String {
    format!("https://{GOOD}{path}")
}

/// An origin that speaks HTTP/2 alone, and says GOAWAY at `/open/last`. Gives the URLs asked for.
fn origin(rig: &Rig) -> Result<impl Fn() -> Vec<String>> {
    let mut config = ServerConfig::clone(&*rig.origin_config()?);
    config.alpn_protocols = vec![b"h2".into()];
    let acceptor = TlsAcceptor::from(Arc::new(config));
    let seen = Arc::new(Mutex::new(Vec::new()));
    let log = Arc::clone(&seen);
    rig.lab.serve((rig.lab.name(GOOD), 443), move |client| {
        let serve = async |socket| {
            let mut connection = h2::server::handshake(acceptor.accept(socket).await?).await?;
            while let Some((request, respond)) = connection.accept().await.transpose()? {
                log.lock().expect("no holder panics").push(request.uri().to_string());
                if request.uri().path() == "/open/last" {
                    connection.graceful_shutdown();
                }
                tokio::spawn(echo(request.into_body(), respond));
            }
            Ok(())
        };
        block_on(client.socket().try_clone()?, serve).map_err(io::Error::other)
    })?;
    Ok(move || seen.lock().expect("no holder panics").clone())
}

/// Sends each piece back as it comes, and ends as gRPC does.
async fn echo(mut body: RecvStream, mut respond: SendResponse<Bytes>) -> Result<()> {
    let mut reply = respond.send_response(hyper::Response::new(()), false)?;
    while let Some(piece) = body.data().await.transpose()? {
        body.flow_control().release_capacity(piece.len())?;
        reply.send_data(piece, false)?;
    }
    Ok(reply.send_trailers(HeaderMap::from_iter([("grpc-status".parse()?, 0.into())]))?)
}

/// Runs `work` with a connection that offers HTTP/2 alone.
fn with_client(rig: &Rig, work: impl AsyncFnOnce(SendRequest<Bytes>) -> Result<()>) -> Result<()> {
    let mut config = rig.client_config()?;
    config.alpn_protocols = vec![b"h2".into()];
    block_on(rig.guest.connect((rig.guest.resolve(GOOD)?, 443))?, async |socket| {
        let stream = TlsConnector::from(Arc::new(config)).connect(GOOD.try_into()?, socket).await?;
        let (client, connection) = h2::client::handshake(stream).await?;
        tokio::spawn(connection);
        work(client).await
    })
}

fn block_on(
    socket: TcpStream,
    work: impl AsyncFnOnce(tokio::net::TcpStream) -> Result<()>,
) -> Result<()> {
    socket.set_nonblocking(true)?;
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        tokio::time::timeout(outgate_lab::PATIENCE, work(socket.try_into()?)).await?
    })
}

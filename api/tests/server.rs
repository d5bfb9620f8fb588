//! A server that is paused between two requests.

use std::convert::Infallible;
use std::pin::pin;
use std::time::Duration;

use hyper::Response;
use hyper::service::service_fn;
use outgate_api::server::Server;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::Notify;
use tokio::time::timeout;

#[tokio::test]
async fn a_pause_waits_for_a_response_ends_its_connection_and_holds_new_ones_back() {
    let (folder, server) = (tempfile::tempdir().unwrap(), Server::default());
    let path = folder.path().join("socket");
    let (listener, serving) = (UnixListener::bind(&path).unwrap(), server.clone());
    tokio::spawn(async move {
        loop {
            let ((stream, _), blocker) = serving.accept(|| listener.accept()).await;
            let answer = service_fn(async |_| {
                BEGUN.notify_one();
                MAY_ANSWER.notified().await;
                Ok::<_, Infallible>(Response::new(String::new()))
            });
            tokio::spawn(serving.serve(answer, stream, blocker));
        }
    });
    let ask = async || {
        let mut stream = UnixStream::connect(&path).await.unwrap();
        stream.write_all(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n").await.unwrap();
        stream
    };
    let mut buffer = [0; 256];
    let mut kept = ask().await;
    BEGUN.notified().await;
    let mut pause = pin!(server.pause());
    assert!(timeout(MOMENT, &mut pause).await.is_err());
    MAY_ANSWER.notify_one();
    assert!(kept.read(&mut buffer).await.unwrap() > 0);

    let pause = pause.await;
    MAY_ANSWER.notify_one();
    let mut late = ask().await;
    assert_eq!(kept.read(&mut buffer).await.unwrap(), 0);
    assert!(timeout(MOMENT, late.read(&mut buffer)).await.is_err());

    drop(pause);
    assert!(late.read(&mut buffer).await.unwrap() > 0);
}

static BEGUN: Notify = Notify::const_new();
static MAY_ANSWER: Notify = Notify::const_new();
/// In which nothing may happen, so a slow machine cannot fail the test.
const MOMENT: Duration = Duration::from_millis(100);

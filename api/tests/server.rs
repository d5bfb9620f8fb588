//! A server that is paused between two requests.

use std::convert::Infallible;

use hyper::Response;
use hyper::service::service_fn;
use outgate_api::server::Server;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};

#[tokio::test]
async fn a_pause_ends_a_kept_connection_and_a_new_one_waits_for_its_end() {
    let (folder, server) = (tempfile::tempdir().unwrap(), Server::default());
    let path = folder.path().join("socket");
    let (listener, serving) = (UnixListener::bind(&path).unwrap(), server.clone());
    tokio::spawn(async move {
        loop {
            let ((stream, _), admission) = serving.accept(|| listener.accept()).await;
            let answer = service_fn(async |_| Ok::<_, Infallible>(Response::new(String::new())));
            tokio::spawn(serving.serve(answer, stream, admission));
        }
    });
    let ask = async || {
        let mut stream = UnixStream::connect(&path).await.unwrap();
        stream.write_all(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n").await.unwrap();
        stream
    };
    let mut buffer = [0; 256];
    let mut kept = ask().await;
    assert!(kept.read(&mut buffer).await.unwrap() > 0);

    let pause = server.pause().await;
    let mut late = ask().await;
    assert_eq!(kept.read(&mut buffer).await.unwrap(), 0);
    assert!(late.try_read(&mut buffer).is_err());

    drop(pause);
    assert!(late.read(&mut buffer).await.unwrap() > 0);
}

//! Messages and descriptors over real socket pairs.

#![expect(clippy::unwrap_used, reason = "a helper's failure is the test's failure")]

use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use outgate_api::channel::{self, Error, MAX_DESCRIPTORS, Receiver, Sender};
use rustix::io::{FdFlags, fcntl_getfd};

#[tokio::test]
async fn descriptors_stay_with_their_message() {
    let (mut sender, mut receiver) = connected(100);
    let (mut output, input) = std::io::pipe().unwrap();
    let counts = [0, MAX_DESCRIPTORS, 0, 1];
    for count in counts {
        sender.send(&count.to_string(), &vec![input.as_fd(); count]).await.unwrap();
    }
    let too_many = sender.send(&String::new(), &[input.as_fd(); MAX_DESCRIPTORS + 1]).await;
    assert!(matches!(too_many, Err(Error::TooManyDescriptors(251))));
    drop((sender, input));

    for count in counts {
        let (message, descriptors) = receiver.recv().await.unwrap().unwrap();
        assert_eq!((message, descriptors.len()), (count.to_string(), count));
        for descriptor in descriptors {
            assert_eq!(fcntl_getfd(&descriptor), Ok(FdFlags::CLOEXEC));
            rustix::io::write(descriptor, b".").unwrap();
        }
    }
    assert!(receiver.recv().await.unwrap().is_none());
    assert_eq!(output.read_to_end(&mut Vec::new()).unwrap(), MAX_DESCRIPTORS + 1);
}

#[tokio::test]
async fn a_large_message_survives_cancelling_on_both_sides() {
    let (mut sender, mut receiver) = connected(64 << 20);
    let large = "0123456789".repeat(3 << 20);
    let (_, pipe) = std::io::pipe().unwrap();
    sender.send(&"first".into(), &[]).await.unwrap();
    assert!(briefly(sender.send(&large, &[pipe.as_fd()])).await.is_none());
    let sending = tokio::spawn(async move { sender.send(&"last".into(), &[]).await });

    let (mut received, mut cancelled) = (Vec::new(), 0);
    while received.len() < 3 {
        match briefly(receiver.recv()).await {
            Some(next) => {
                received.push(next.unwrap().map(|(text, fds)| (text, fds.len())).unwrap())
            }
            None => cancelled += 1,
        }
    }
    sending.await.unwrap().unwrap();
    assert!(cancelled > 0);
    assert!(received == [("first".into(), 0), (large, 1), ("last".into(), 0)]);
}

#[tokio::test]
async fn a_bad_frame_is_an_error_that_names_the_fault() {
    for (frame, fault) in [
        (&b"\xff\xff\xff\xff\0"[..], "over the limit of 100"),
        (b"\x02\0", "middle of a message"),
        (b"\x09\0\0\0\0\"a", "middle of a message"),
        (b"\x01\0\0\0\x007", "cannot decode"),
        (b"\x02\0\0\0\x01\"\"", "0 of 1 descriptors"),
    ] {
        let (mut peer, socket) = UnixStream::pair().unwrap();
        let (_, mut receiver) = channel::open::<(), String>(socket.into(), 100).unwrap();
        peer.write_all(frame).unwrap();
        drop(peer);
        let error = receiver.recv().await.unwrap_err().to_string();
        assert!(error.contains(fault), "{error}");
    }
}

#[tokio::test]
async fn a_peer_that_dies_with_unread_messages_is_a_plain_end() {
    let (peer, socket) = UnixStream::pair().unwrap();
    let (mut sender, mut receiver) = channel::open::<u8, u8>(socket.into(), 100).unwrap();
    sender.send(&1, &[]).await.unwrap();
    drop(peer);
    assert!(receiver.recv().await.unwrap().is_none());
    assert!(matches!(sender.send(&2, &[]).await, Err(Error::Send(_))));
}

fn connected(limit: usize) -> (Sender<String>, Receiver<String>) {
    let (one, other) = UnixStream::pair().unwrap();
    let (sender, _) = channel::open::<_, ()>(one.into(), limit).unwrap();
    let (_, receiver) = channel::open::<(), _>(other.into(), limit).unwrap();
    (sender, receiver)
}

/// Cancels what does not finish within one turn of the runtime.
async fn briefly<T>(future: impl Future<Output = T>) -> Option<T> {
    tokio::select! {
        biased;
        output = future => Some(output),
        () = tokio::task::yield_now() => None,
    }
}

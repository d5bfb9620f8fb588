//! Where the messages of a gRPC stream end.

#[derive(Default)]
pub(super) struct Messages {
    /// As much of the next message's flag and length as has come.
    prefix: Vec<u8>,
    /// Of the present message.
    left: usize,
}

impl Messages {
    /// Follows `data`, and says whether a message ends where it does.
    pub(super) fn end_with(&mut self, mut data: &[u8]) -> bool {
        loop {
            let skipped = self.left.min(data.len());
            self.left -= skipped;
            let Some((&byte, rest)) = data.get(skipped..).and_then(<[u8]>::split_first) else {
                return self.left == 0 && self.prefix.is_empty();
            };
            data = rest;
            self.prefix.push(byte);
            if let [_, a, b, c, d] = *self.prefix.as_slice() {
                self.left = u32::from_be_bytes([a, b, c, d]) as usize;
                self.prefix.clear();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_end_is_found_however_the_stream_is_cut() {
        let stream = b"\0\0\0\0\x03yes\0\0\0\0\0\0\0\0\0\x01s";
        for cut in 1..stream.len() {
            let (mut messages, (first, second)) = (Messages::default(), stream.split_at(cut));
            assert_eq!(messages.end_with(first), [8, 13].contains(&cut), "{cut}");
            assert!(messages.end_with(second), "{cut}");
        }
    }
}

//! Masks the messages that a host sends on a WebSocket (RFC 6455 and 7692).
//!
//! A frame leaves as it came, unless it is compressed or an echo may run on into the next. What
//! was compressed leaves uncompressed, which the extension allows for any message.

use std::mem::take;
use std::rc::Rc;

use bytes::Bytes;
use hyper::header::{HeaderMap, UPGRADE};

use super::coding::{self, Coding, Decoder};
use super::mask::{Length, Mask};
use super::mask_stream::MAX_GATHERED_BYTES;
use super::report::{SecretRecorder, Withheld};

/// Turns the host's frames into those that the sandbox may see.
pub(crate) struct WebSocketMasker {
    mask: Mask,
    /// Control frames have their own mask, since they may come between a message's fragments.
    control_mask: Mask,
    report: Rc<SecretRecorder>,
    /// Present if the host has agreed to compress. Its state lasts from message to message.
    decoder: Option<Decoder>,
    /// The part received so far of the next frame's header.
    header: Vec<u8>,
    frame: Option<Frame>,
    message: Option<Message>,
    /// The frame's payload so far, decompressed.
    gathered: Vec<u8>,
}

#[derive(Clone, Copy)]
struct Frame {
    /// The flags and the opcode.
    first: u8,
    left: u64,
    /// The frame is too long to be read whole, so its header has been sent already.
    is_streaming: bool,
}

struct Message {
    /// The opcode of the next frame that is sent.
    opcode: u8,
    length: Length,
    is_compressed: bool,
    /// The message's deflate stream has had a final block, so the rest is padding.
    is_spent: bool,
}

/// Removes from a request's offers the extensions that cannot be searched.
pub(super) fn narrow_offers(headers: &mut HeaderMap) {
    coding::retain_items(headers, EXTENSIONS, |name| name == DEFLATE, None);
}

impl WebSocketMasker {
    /// `headers` are those of the host's 101, masked.
    pub(super) fn new(
        headers: &HeaderMap,
        mask: Mask,
        report: Rc<SecretRecorder>,
    ) -> Result<Self, Withheld> {
        for (header, shown, known) in
            [(UPGRADE.as_str(), "upgrade", "websocket"), (EXTENSIONS, EXTENSIONS, DEFLATE)]
        {
            let mut items = coding::items(headers, header);
            if let Some(item) = items.find(|item| coding::name_of(item) != known) {
                return Err(coding::unknown(shown, &item));
            }
        }
        Ok(Self {
            control_mask: mask.clone(),
            mask,
            report,
            decoder: headers.contains_key(EXTENSIONS).then(|| Decoder::new(Coding::Raw)),
            header: Vec::new(),
            frame: None,
            message: None,
            gathered: Vec::new(),
        })
    }

    /// Takes some of `input`, and adds to `output` what can be sent now.
    pub(super) fn step(&mut self, input: &mut Bytes, output: &mut Vec<u8>) -> Result<(), Withheld> {
        if self.frame.is_none() {
            self.frame = self.begin(input, output)?;
        }
        let Some(mut frame) = self.frame.take() else { return Ok(()) };
        let offered = usize::try_from(frame.left).map_or(input.len(), |it| it.min(input.len()));
        let mut data = input.slice(..offered);
        if frame.is_streaming {
            output.extend_from_slice(&self.mask.pass(take(&mut data), Length::Fixed));
        } else if frame.first & CONTROL != 0 {
            self.gathered.extend_from_slice(&take(&mut data));
        } else {
            self.gather(&mut data)?;
        }
        frame.left -= input.split_to(offered - data.len()).len() as u64;
        if frame.left == 0 {
            return self.end(frame, output);
        }
        if self.gathered.len() > MAX_GATHERED_BYTES {
            self.send_gathered(false, output);
        }
        self.frame = Some(frame);
        Ok(())
    }

    /// Reads a frame's header, if all of it has come.
    fn begin(
        &mut self,
        input: &mut Bytes,
        output: &mut Vec<u8>,
    ) -> Result<Option<Frame>, Withheld> {
        let (first, left) = loop {
            match *self.header.as_slice() {
                // Only clients mask their frames.
                [_, 0x80..=0xff] => return Err(MALFORMED),
                [first, length @ ..126] => break (first, length.into()),
                [first, 126, a, b] => break (first, u16::from_be_bytes([a, b]).into()),
                [first, 127, a @ ..0x80, b, c, d, e, f, g, h] => {
                    break (first, u64::from_be_bytes([a, b, c, d, e, f, g, h]));
                }
                [_, 127, 0x80..=0xff] => return Err(MALFORMED),
                _ if input.is_empty() => return Ok(None),
                _ => self.header.extend_from_slice(&input.split_to(1)),
            }
        };
        self.header.clear();
        let (is_final, is_compressed) = (first & FINAL != 0, first & COMPRESSED != 0);
        match (first & !(FINAL | COMPRESSED), &self.message) {
            (CLOSE | PING | PONG, _) if is_final && !is_compressed && left <= MAX_CONTROL_BYTES => {
            }
            (CONTINUATION, Some(_)) if !is_compressed => {}
            (opcode @ (TEXT | BINARY), None) if !is_compressed || self.decoder.is_some() => {
                let length = if opcode == TEXT { Length::Free } else { Length::Fixed };
                self.message = Some(Message { opcode, length, is_compressed, is_spent: false });
            }
            _ => return Err(MALFORMED),
        }
        let is_long = is_final && left > MAX_GATHERED_BYTES as u64;
        let streaming = self.message.take_if(|message| is_long && !message.is_compressed);
        if let Some(message) = &streaming {
            write_header(FINAL | message.opcode, left + self.mask.held() as u64, output);
        }
        Ok(Some(Frame { first, left, is_streaming: streaming.is_some() }))
    }

    /// Takes some of a message's `data`.
    fn gather(&mut self, data: &mut Bytes) -> Result<(), Withheld> {
        let compressed = self.message.as_mut().filter(|message| message.is_compressed);
        match compressed.zip(self.decoder.as_mut()) {
            None => self.gathered.extend_from_slice(&take(data)),
            Some((message, _)) if message.is_spent => data.clear(),
            Some((message, decoder)) => match decoder.step_to_end(data)? {
                Some(text) => self.gathered.extend_from_slice(&text),
                None => (message.is_spent, *decoder) = (true, Decoder::new(Coding::Raw)),
            },
        }
        Ok(())
    }

    fn end(&mut self, frame: Frame, output: &mut Vec<u8>) -> Result<(), Withheld> {
        let is_final = frame.first & FINAL != 0;
        if frame.is_streaming {
            output.extend_from_slice(&self.mask.end(Bytes::new(), Length::Fixed));
        } else if frame.first & CONTROL != 0 {
            let payload = self.control_mask.end(take(&mut self.gathered).into(), Length::Fixed);
            write_frame(frame.first, &payload, output);
        } else {
            if is_final && self.message.as_ref().is_some_and(|message| message.is_compressed) {
                let mut omitted = Bytes::from_static(OMITTED_TAIL);
                while !omitted.is_empty() {
                    self.gather(&mut omitted)?;
                }
            }
            self.send_gathered(is_final, output);
        }
        Ok(())
    }

    fn send_gathered(&mut self, is_final: bool, output: &mut Vec<u8>) {
        let Some(mut message) = self.message.take() else { return };
        let text = take(&mut self.gathered).into();
        if is_final {
            write_frame(FINAL | message.opcode, &self.mask.end(text, message.length), output);
        } else {
            write_frame(message.opcode, &self.mask.pass(text, message.length), output);
            message.opcode = CONTINUATION;
            self.message = Some(message);
        }
    }

    /// Records why the connection ends, and tells the client.
    pub(super) fn close(&self, why: &Withheld, output: &mut Vec<u8>) {
        self.report.withheld(why);
        let reason = format!("outgate withheld a message: {why}");
        write_frame(
            FINAL | CLOSE,
            &[&PROTOCOL_ERROR.to_be_bytes(), reason.as_bytes()].concat(),
            output,
        );
    }
}

fn write_frame(first: u8, payload: &[u8], output: &mut Vec<u8>) {
    write_header(first, payload.len() as u64, output);
    output.extend_from_slice(payload);
}

fn write_header(first: u8, length: u64, output: &mut Vec<u8>) {
    output.push(first);
    match length.to_be_bytes() {
        [0, 0, 0, 0, 0, 0, 0, short @ ..126] => output.push(short),
        [0, 0, 0, 0, 0, 0, high, low] => output.extend([126, high, low]),
        long => output.extend([127].into_iter().chain(long)),
    }
}

const EXTENSIONS: &str = "sec-websocket-extensions";
const DEFLATE: &str = "permessage-deflate";
/// A sender removes these bytes from the end of each compressed message.
const OMITTED_TAIL: &[u8] = &[0, 0, 0xff, 0xff];

const FINAL: u8 = 0x80;
const COMPRESSED: u8 = 0x40;
const CONTROL: u8 = 8;
const CONTINUATION: u8 = 0;
const TEXT: u8 = 1;
const BINARY: u8 = 2;
const CLOSE: u8 = 8;
const PING: u8 = 9;
const PONG: u8 = 10;
const MAX_CONTROL_BYTES: u64 = 125;
const PROTOCOL_ERROR: u16 = 1002;
const MALFORMED: Withheld = Withheld::Malformed("WebSocket framing");

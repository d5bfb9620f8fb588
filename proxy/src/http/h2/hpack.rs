//! Rewrites `:path` in HPACK header blocks (RFC 7541), and decodes no other value but `:method`.
//!
//! A block passes as it is unless its path changes. If the sender put that path in its dynamic table,
//! the receiver's table would differ from then on. So every later reference to the table is replaced
//! by the field that it stands for.

use std::borrow::Cow;
use std::collections::VecDeque;

use httlib_huffman::DecoderSpeed;

pub(crate) type Rewrite = fn(&[u8]) -> Cow<'_, [u8]>;

pub(super) struct PathRewriter {
    rewrite: Rewrite,
    /// The sender's dynamic table, newest first. Sizes are underestimated, so it may hold older
    /// entries too, which does not change the index of any.
    table: VecDeque<HeaderField<'static>>,
    table_size: usize,
    /// The receiver's table is no longer the sender's.
    has_diverged: bool,
}

/// A header whose name and value are still encoded, each with its length.
#[derive(Clone)]
struct HeaderField<'a> {
    name: HeaderFieldName<'a>,
    value: Cow<'a, [u8]>,
}

#[derive(Clone)]
enum HeaderFieldName<'a> {
    Static(usize),
    Literal(Cow<'a, [u8]>),
}

impl PathRewriter {
    pub(super) fn new(rewrite: Rewrite) -> Self {
        Self { rewrite, table: VecDeque::new(), table_size: 0, has_diverged: false }
    }

    /// Returns the new block, and the method and path as they were sent. Returns `None` if the
    /// block is invalid.
    pub(super) fn rewrite(&mut self, mut block: &[u8]) -> Option<(Vec<u8>, [Vec<u8>; 2])> {
        let (mut output, mut method, mut path) = (Vec::with_capacity(block.len()), None, None);
        while let Some(&first) = block.first() {
            let start = block;
            let field = match first {
                INDEXED.. => self.indexed(integer(&mut block, 7)?)?,
                INDEXING.. => Some(self.literal(&mut block, 6)?),
                SIZE_UPDATE.. => integer(&mut block, 5).map(|_| None)?,
                _ => Some(self.literal(&mut block, 4)?),
            };
            let as_sent = start.get(..start.len() - block.len())?;
            let Some(mut field) = field else {
                output.extend_from_slice(as_sent);
                continue;
            };
            let entry = (INDEXING..INDEXED).contains(&first).then(|| field.to_owned());
            let mut is_changed = false;
            // Only the first of each matters, since `h2` refuses a block that repeats either.
            if method.is_none() && field.name.is(b":method", METHOD) {
                method = Some(text(&field.value)?);
            } else if path.is_none() && field.name.is(b":path", PATH) {
                let path = path.insert(text(&field.value)?);
                if let Cow::Owned(rewritten) = (self.rewrite)(path) {
                    (field.value, is_changed) = (string(&rewritten).into(), true);
                }
            }
            let has_diverged = self.has_diverged || (is_changed && entry.is_some());
            if is_changed || has_diverged {
                field.write(&mut output);
            } else {
                output.extend_from_slice(as_sent);
            }
            self.has_diverged = has_diverged;
            entry.into_iter().for_each(|entry| self.insert(entry));
            if output.len() > MAX_BLOCK_BYTES {
                return None;
            }
        }
        Some((output, [method, path].map(Option::unwrap_or_default)))
    }

    /// Looks up an indexed field. The inner `None` is for a static field that is of no interest.
    fn indexed(&self, index: usize) -> Option<Option<HeaderField<'_>>> {
        let value: &[u8] = match index {
            2 => b"\x03GET",
            3 => b"\x04POST",
            4 => b"\x01/",
            5 => b"\x0b/index.html",
            ..FIRST_DYNAMIC => return Some(None),
            _ => return Some(Some(self.table.get(index - FIRST_DYNAMIC)?.borrow())),
        };
        Some(Some(HeaderField { name: HeaderFieldName::Static(index), value: value.into() }))
    }

    fn literal<'a, 'b: 'a>(
        &'a self,
        block: &mut &'b [u8],
        prefix_bits: u8,
    ) -> Option<HeaderField<'a>> {
        let name = match integer(block, prefix_bits)? {
            0 => HeaderFieldName::Literal(encoded_string(block)?.into()),
            index @ ..FIRST_DYNAMIC => HeaderFieldName::Static(index),
            index => self.table.get(index - FIRST_DYNAMIC)?.borrow().name,
        };
        Some(HeaderField { name, value: encoded_string(block)?.into() })
    }

    fn insert(&mut self, entry: HeaderField<'static>) {
        self.table_size += entry.least_size();
        self.table.push_front(entry);
        while self.table_size > TABLE_BYTES
            && let Some(oldest) = self.table.pop_back()
        {
            self.table_size -= oldest.least_size();
        }
    }
}

impl HeaderField<'_> {
    fn borrow(&self) -> HeaderField<'_> {
        let name = match &self.name {
            HeaderFieldName::Static(index) => HeaderFieldName::Static(*index),
            HeaderFieldName::Literal(name) => HeaderFieldName::Literal(Cow::Borrowed(name)),
        };
        HeaderField { name, value: Cow::Borrowed(&self.value) }
    }

    fn to_owned(&self) -> HeaderField<'static> {
        let name = match &self.name {
            HeaderFieldName::Static(index) => HeaderFieldName::Static(*index),
            HeaderFieldName::Literal(name) => HeaderFieldName::Literal(name.to_vec().into()),
        };
        HeaderField { name, value: self.value.to_vec().into() }
    }

    /// Returns a lower bound of its size in a table. A Huffman character takes under four bytes.
    fn least_size(&self) -> usize {
        let name = if let HeaderFieldName::Literal(name) = &self.name { name.len() } else { 0 };
        32 + (name + self.value.len()) / 8
    }

    /// Writes the field as a literal that enters no table.
    fn write(&self, output: &mut Vec<u8>) {
        match &self.name {
            HeaderFieldName::Static(index) => write_integer(output, *index, 4),
            HeaderFieldName::Literal(name) => output.extend([0].iter().chain(name.iter())),
        }
        output.extend_from_slice(&self.value);
    }
}

impl HeaderFieldName<'_> {
    fn is(&self, spelling: &[u8], indexes: [usize; 2]) -> bool {
        match self {
            Self::Static(index) => indexes.contains(index),
            Self::Literal(name) => {
                name.len() <= 1 + spelling.len() && text(name).is_some_and(|it| it == spelling)
            }
        }
    }
}

/// Takes an integer that begins in the low bits of a byte.
fn integer(block: &mut &[u8], prefix_bits: u8) -> Option<usize> {
    let full = (1 << prefix_bits) - 1;
    let mut value = usize::from(*block.split_off_first()?) & full;
    if value < full {
        return Some(value);
    }
    for shift in [0, 7, 14, 21] {
        let byte = *block.split_off_first()?;
        value += usize::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}

fn write_integer(output: &mut Vec<u8>, value: usize, prefix_bits: u8) {
    let low_byte = |value: usize| value.to_le_bytes().into_iter().take(1);
    let full = (1 << prefix_bits) - 1;
    output.extend(low_byte(value.min(full)));
    let Some(mut rest) = value.checked_sub(full) else { return };
    while rest >= 0x80 {
        output.extend(low_byte(rest | 0x80));
        rest >>= 7;
    }
    output.extend(low_byte(rest));
}

/// Takes a string with its length.
fn encoded_string<'a>(block: &mut &'a [u8]) -> Option<&'a [u8]> {
    let mut content = *block;
    let length = integer(&mut content, 7)?;
    block.split_off(..block.len() - content.len() + length)
}

fn text(mut encoded: &[u8]) -> Option<Vec<u8>> {
    let is_huffman = *encoded.first()? >= 0x80;
    integer(&mut encoded, 7)?;
    if !is_huffman {
        return Some(encoded.to_vec());
    }
    let mut decoded = Vec::new();
    httlib_huffman::decode(encoded, &mut decoded, DecoderSpeed::FourBits).ok()?;
    Some(decoded)
}

fn string(text: &[u8]) -> Vec<u8> {
    let mut encoded = Vec::new();
    write_integer(&mut encoded, text.len(), 7);
    encoded.extend_from_slice(text);
    encoded
}

/// This is four times the largest head served, so that one which is merely too large gets its 431.
pub(super) const MAX_BLOCK_BYTES: usize = 256 << 10;
/// The dynamic table's size until a peer's settings change it, which hyper's do not.
const TABLE_BYTES: usize = 4096;
const FIRST_DYNAMIC: usize = 62;
const METHOD: [usize; 2] = [2, 3];
const PATH: [usize; 2] = [4, 5];

// The lowest first byte of each representation. Below them are literals that enter no table.
const INDEXED: u8 = 0x80;
const INDEXING: u8 = 0x40;
const SIZE_UPDATE: u8 = 0x20;

//! The escapes in which URLs, JSON and HTML may write a character.

/// A byte, or the UTF-8 of a character that an escape stands for.
#[derive(Clone, Copy)]
pub(super) struct Decoded {
    bytes: [u8; 4],
    length: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum EscapeError {
    /// The text ends too soon to tell.
    Unfinished,
    NoEscape,
}

impl Decoded {
    pub(super) fn as_bytes(&self) -> &[u8] {
        self.bytes.get(..self.length).unwrap_or_default()
    }

    /// Reads the escape that this character begins and `tail` continues, and gives how much of
    /// `tail` it takes. The result may begin another, as in `%252F`.
    pub(super) fn unescape(self, tail: &[u8]) -> Result<(Self, usize), EscapeError> {
        let mut reader = EscapeReader { rest: tail, depth: MAX_OUTER_ESCAPES };
        Ok((reader.escape(self.as_bytes())?, tail.len() - reader.rest.len()))
    }

    fn of_code_point(number: u32) -> Result<Self, EscapeError> {
        let mut bytes = [0; 4];
        let length =
            char::from_u32(number).ok_or(EscapeError::NoEscape)?.encode_utf8(&mut bytes).len();
        Ok(Self { bytes, length })
    }
}

impl From<u8> for Decoded {
    fn from(byte: u8) -> Self {
        Self { bytes: [byte, 0, 0, 0], length: 1 }
    }
}

/// The characters that begin an escape.
pub(super) const INTRODUCERS: [u8; 3] = *b"%\\&";

/// What follows the first character of an escape. It may itself be escaped, as the `/` of `\/` is
/// in `%5C%2F`.
struct EscapeReader<'a> {
    rest: &'a [u8],
    /// How many layers of escaping one of these characters may still have.
    depth: usize,
}

impl EscapeReader<'_> {
    fn escape(&mut self, first: &[u8]) -> Result<Decoded, EscapeError> {
        match first {
            b"%" => self.hex_byte(),
            b"\\" => self.backslash(),
            b"&" => self.entity(),
            _ => Err(EscapeError::NoEscape),
        }
    }

    /// Returns the next character. No escape continues with `%` or `&`, so those begin another.
    fn next(&mut self) -> Result<u8, EscapeError> {
        let mut byte = *self.rest.split_off_first().ok_or(EscapeError::Unfinished)?;
        for depth in (0..self.depth).rev() {
            if !matches!(byte, b'%' | b'&') {
                break;
            }
            let mut outer = EscapeReader { rest: self.rest, depth };
            let &[decoded] = outer.escape(&[byte])?.as_bytes() else {
                return Err(EscapeError::NoEscape);
            };
            (byte, self.rest) = (decoded, outer.rest);
        }
        Ok(byte)
    }

    fn backslash(&mut self) -> Result<Decoded, EscapeError> {
        match self.next()? {
            byte @ (b'/' | b'\\' | b'"' | b'\'') => Ok(byte.into()),
            b'n' => Ok(b'\n'.into()),
            b'r' => Ok(b'\r'.into()),
            b'x' => self.hex_byte(),
            b'u' => match self.hex_number(4)? {
                high @ 0xd800..0xdc00 => {
                    if self.next()? != b'\\' || self.next()? != b'u' {
                        return Err(EscapeError::NoEscape);
                    }
                    let low =
                        self.hex_number(4)?.checked_sub(0xdc00).ok_or(EscapeError::NoEscape)?;
                    Decoded::of_code_point(0x10000 + ((high - 0xd800) << 10) + low)
                }
                number => Decoded::of_code_point(number),
            },
            _ => Err(EscapeError::NoEscape),
        }
    }

    fn entity(&mut self) -> Result<Decoded, EscapeError> {
        let (mut name, mut length) = ([0; MAX_ENTITY_BYTES], 0);
        loop {
            match (self.next()?, name.get_mut(length)) {
                (b';', _) => break,
                (byte, Some(slot)) if byte.is_ascii_alphanumeric() || byte == b'#' => *slot = byte,
                _ => return Err(EscapeError::NoEscape),
            }
            length += 1;
        }
        let number = |digits: &[u8], radix| {
            let digits = str::from_utf8(digits).ok();
            let number = digits.and_then(|it| u32::from_str_radix(it, radix).ok());
            Decoded::of_code_point(number.ok_or(EscapeError::NoEscape)?)
        };
        match name.split_at(length).0 {
            [b'#', b'x' | b'X', digits @ ..] => number(digits, 16),
            [b'#', digits @ ..] => number(digits, 10),
            name => {
                let known = ENTITIES.iter().find(|(known, _)| known.as_bytes() == name);
                Ok(known.ok_or(EscapeError::NoEscape)?.1.into())
            }
        }
    }

    fn hex_byte(&mut self) -> Result<Decoded, EscapeError> {
        u8::try_from(self.hex_number(2)?).map(Decoded::from).map_err(|_| EscapeError::NoEscape)
    }

    fn hex_number(&mut self, digits: usize) -> Result<u32, EscapeError> {
        (0..digits).try_fold(0, |number, _| {
            Ok(number << 4 | char::from(self.next()?).to_digit(16).ok_or(EscapeError::NoEscape)?)
        })
    }
}

/// JSON in a URL that is itself a parameter of another URL has two layers.
const MAX_OUTER_ESCAPES: usize = 2;
/// This leaves room for `#x0010FFFF`, and for the longest name below.
const MAX_ENTITY_BYTES: usize = 10;

/// HTML's names for the punctuation of ASCII.
#[rustfmt::skip]
const ENTITIES: [(&str, u8); 34] = [
    ("amp", b'&'), ("apos", b'\''), ("ast", b'*'), ("bsol", b'\\'), ("colon", b':'),
    ("comma", b','), ("commat", b'@'), ("dollar", b'$'), ("equals", b'='), ("excl", b'!'),
    ("grave", b'`'), ("gt", b'>'), ("Hat", b'^'), ("lbrace", b'{'), ("lbrack", b'['),
    ("lcub", b'{'), ("lowbar", b'_'), ("lpar", b'('), ("lsqb", b'['), ("lt", b'<'), ("num", b'#'),
    ("percnt", b'%'), ("period", b'.'), ("plus", b'+'), ("quest", b'?'), ("quot", b'"'),
    ("rbrace", b'}'), ("rbrack", b']'), ("rcub", b'}'), ("rpar", b')'), ("rsqb", b']'),
    ("semi", b';'), ("sol", b'/'), ("vert", b'|'),
];

//! Writes JSON objects from values that may be absent.

use std::fmt::Write;

use super::record::{RawJson, RawRecord};

/// An object that is being written. Its keys are ours, and need no escapes.
pub(super) struct Object(String);

/// What can stand after a key.
pub(super) trait ToJson {
    /// Writes nothing if the key is to be left out.
    fn write(self, out: &mut String);
}

impl Object {
    pub(super) fn build(fill: impl FnOnce(&mut Self)) -> String {
        let mut object = Self(String::with_capacity(USUAL_EVENT_BYTES));
        object.0.push('{');
        fill(&mut object);
        object.0.push('}');
        object.0
    }

    pub(super) fn put(&mut self, key: &'static str, value: impl ToJson) -> &mut Self {
        let start = self.key(key);
        let empty = self.0.len();
        value.write(&mut self.0);
        if self.0.len() == empty {
            self.0.truncate(start);
        }
        self
    }

    /// Adds an object, unless `fill` leaves it empty.
    pub(super) fn nest(
        &mut self,
        key: &'static str,
        fill: impl FnOnce(&mut Self) -> &mut Self,
    ) -> &mut Self {
        let start = self.key(key);
        self.0.push('{');
        fill(self);
        if self.0.ends_with('{') {
            self.0.truncate(start);
        } else {
            self.0.push('}');
        }
        self
    }

    /// Adds the fields that have not been taken.
    pub(super) fn rest(&mut self, record: &RawRecord) -> &mut Self {
        for (key, value) in record.rest() {
            self.separate();
            self.0.extend([key.json(), ":", value.json()]);
        }
        self
    }

    /// Returns where the member starts.
    fn key(&mut self, key: &str) -> usize {
        let start = self.0.len();
        self.separate();
        self.0.push('"');
        self.0.push_str(key);
        self.0.push_str("\":");
        start
    }

    fn separate(&mut self) {
        if !self.0.ends_with('{') {
            self.0.push(',');
        }
    }
}

/// A list of objects that each have one value, under this key.
pub(super) struct Each<'a>(pub(super) &'static str, pub(super) &'a [RawJson<'a>]);

impl ToJson for Each<'_> {
    fn write(self, out: &mut String) {
        out.push('[');
        for (index, value) in self.1.iter().enumerate() {
            out.extend([if index == 0 { "{\"" } else { ",{\"" }, self.0, "\":", value.json(), "}"]);
        }
        out.push(']');
    }
}

impl ToJson for RawJson<'_> {
    fn write(self, out: &mut String) {
        out.push_str(self.json());
    }
}

impl ToJson for &str {
    fn write(self, out: &mut String) {
        if self.bytes().all(|byte| byte >= b' ' && byte != b'"' && byte != b'\\') {
            out.extend(["\"", self, "\""]);
        } else {
            serde_json::Value::from(self).write(out);
        }
    }
}

impl ToJson for serde_json::Value {
    fn write(self, out: &mut String) {
        write!(out, "{self}").expect(IN_MEMORY);
    }
}

impl ToJson for i64 {
    fn write(self, out: &mut String) {
        write!(out, "{self}").expect(IN_MEMORY);
    }
}

impl<T: ToJson> ToJson for Option<T> {
    fn write(self, out: &mut String) {
        if let Some(value) = self {
            value.write(out);
        }
    }
}

impl<T: ToJson + Copy> ToJson for &[T] {
    fn write(self, out: &mut String) {
        out.push('[');
        for (index, value) in self.iter().enumerate() {
            if index > 0 {
                out.push(',');
            }
            value.write(out);
        }
        out.push(']');
    }
}

pub(super) const IN_MEMORY: &str = "plain data can always be written to memory";

/// Most events fit, and so are allocated once.
pub(super) const USUAL_EVENT_BYTES: usize = 1280;

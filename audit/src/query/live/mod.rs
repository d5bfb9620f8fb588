//! What sandboxes are doing now, for `outgate top`.

mod board;
mod meter;
mod view;

pub use self::board::Board;
pub use self::view::{DENIALS, DESTINATIONS, SANDBOXES, View};

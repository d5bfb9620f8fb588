//! Questions about the journal: which records match, what they add up to, and what happens now.
//!
//! Every answer is built in bounded memory, and its text is printable ASCII.

mod denials;
mod fields;
mod filter;
pub mod live;
mod report;
mod summary;
mod tally;

pub use self::filter::{Filter, HostFilter, parse_time};
pub use self::report::html_report;
pub use self::summary::Summary;

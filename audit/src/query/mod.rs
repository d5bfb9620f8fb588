//! Questions about the journal: which records match, what they add up to, and what happens now.
//!
//! Every answer is built in bounded memory, and its text is printable ASCII.

mod counter;
mod denials;
mod fields;
mod filter;
pub mod live;
mod policy_filter;
mod report;
mod summary;
mod tally;
mod time;

pub use self::filter::{Filter, HostFilter};
pub use self::policy_filter::PolicyFilter;
pub use self::report::html_report;
pub use self::summary::Summary;
pub use self::time::TimeBound;

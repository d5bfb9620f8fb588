// Uses a GraphQL server through Apollo Client, over each of its links, and prints a line for each step.
const { createHash } = require("node:crypto");
const { ApolloClient, HttpLink, InMemoryCache, gql } = require("@apollo/client/core");
const { BatchHttpLink } = require("@apollo/client/link/batch-http");
const { PersistedQueryLink } = require("@apollo/client/link/persisted-queries");

const uri = process.argv[2];
const sha256 = (text) => createHash("sha256").update(text).digest("hex");
const links = {
  post: new HttpLink({ uri }),
  get: new HttpLink({ uri, useGETForQueries: true }),
  batch: new BatchHttpLink({ uri }),
  persisted: new PersistedQueryLink({ sha256 }).concat(new HttpLink({ uri })),
};
const viewer = gql`query { ...Me } fragment Me on Query { me: viewer }`;
const comment = gql`mutation ($body: String) { addComment(body: $body) }`;
const disguised = gql`mutation { ...Write } fragment Write on Mutation { addComment: deleteRepository }`;

const outcome = (call) =>
  call.then(
    ({ data }) => Object.values(data)[0],
    (error) => (error.bodyText ? JSON.parse(error.bodyText).errors[0].message : error.message),
  );

(async () => {
  for (const [name, link] of Object.entries(links)) {
    const client = new ApolloClient({ link, cache: new InMemoryCache() });
    const calls = [client.query({ query: viewer }), client.mutate({ mutation: comment, variables: { body: "canary" } })];
    console.log(`${name}:`, (await Promise.all(calls.map(outcome))).join(", "));
    console.log(`${name}:`, await outcome(client.mutate({ mutation: disguised })));
  }
})();

// GraphQL Yoga, which notes each field that it resolves in `calls.log`. Its argument is its address.
const fs = require("node:fs");
const https = require("node:https");
const { createSchema, createYoga } = require("graphql-yoga");

const ran = (field) => () => {
  fs.appendFileSync("calls.log", `${field}\n`);
  return `ran ${field}`;
};
const schema = createSchema({
  typeDefs: `type Query { viewer: String }
    type Mutation { addComment(body: String): String, deleteRepository: String }`,
  resolvers: {
    Query: { viewer: ran("viewer") },
    Mutation: { addComment: ran("addComment"), deleteRepository: ran("deleteRepository") },
  },
});
const pem = fs.readFileSync("origin.pem");
const yoga = createYoga({ schema, batching: true, logging: false });
https.createServer({ cert: pem, key: pem }, yoga).listen(443, process.argv[2]);

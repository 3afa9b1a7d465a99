// The suite listens on every interface. Preloaded, this keeps it on 127.0.0.1.
const net = require("node:net");

const listen = net.Server.prototype.listen;

net.Server.prototype.listen = function (port, ...rest) {
  // Given a host, Node binds only after a lookup, but the suite reads its port at once.
  const handle = net._createServerHandle("127.0.0.1", Number(port), 4);
  return listen.call(this, handle, ...rest.filter((each) => typeof each === "function"));
};

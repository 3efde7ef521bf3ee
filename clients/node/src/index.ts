export { Client, type ClientOptions, type PublishOptions } from "./client.js";
export type { Tls } from "./connection.js";
export { HeadraceError, PartlyPublished } from "./errors.js";
export { createLogger, type Logger } from "./log.js";
export type { Body, Message } from "./message.js";
export { createOrderEvent, type OrderEvent } from "./orders.js";
export type { Handler, SubscribeOptions, Subscription } from "./subscription.js";

import { randomBytes, randomInt } from "node:crypto";

/** The same fields as `headrace publish --orders` makes, so one pipeline reads both. */
export interface OrderEvent {
  order_id: string;
  sku: string;
  quantity: number;
  price: number;
  country: string;
  placed_at: string;
}

const PRODUCTS = [
  { sku: "kettle", price: 24.5 },
  { sku: "lamp", price: 18.99 },
  { sku: "mug", price: 6.25 },
  { sku: "notebook", price: 3.4 },
  { sku: "umbrella", price: 12 },
];
const COUNTRIES = ["BR", "DE", "FR", "GB", "IN", "JP", "US"];

/** A made-up order, with any fields that are given. */
export function createOrderEvent(fields: Partial<OrderEvent> = {}): OrderEvent {
  return {
    order_id: randomBytes(8).toString("hex"),
    ...pick(PRODUCTS),
    quantity: randomInt(1, 13),
    country: pick(COUNTRIES),
    placed_at: new Date().toISOString(),
    ...fields,
  };
}

function pick<T>(choices: T[]): T {
  return choices[randomInt(choices.length)]!;
}
